"""Every option of the linear layers, against an unsharded float64 reference."""

import dataclasses
import itertools

import pytest
import torch
from torch.nn import functional

from tests.support.layers import TOKENS, Adapter, assert_close, linear, matrix, mixed, params_for
from tp_runtime.toolkit import AllReduceParams, ColumnLinear, Fp8Params, Linear, RowLinear, gemm, silu_mul

FP8 = torch.float8_e4m3fn
SHAPE = (37, 50)  # neither divides by 3, and the first not by 2
both_kinds = pytest.mark.parametrize("kind", [ColumnLinear, RowLinear])


@both_kinds
@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("with_adapters", [False, True])
def test_bias_and_adapters(session, kind, with_bias, with_adapters):
    x, weight, bias = torch.randn(TOKENS, 50), matrix(*SHAPE), torch.randn(37) if with_bias else None
    layer, adapters = kind(weight, bias, max_lora_rank=20), mixed(SHAPE) if with_adapters else None
    y = session.run(layer, x, params_for(session, layer, adapters) if adapters else None)
    assert_close(y, linear(x, weight, bias, adapters))


@pytest.mark.parametrize("gather_output", [False, True])
def test_several_modules_on_one_input(session, gather_output):
    weights, x = [matrix(width, 50) for width in (24, 7, 7)], torch.randn(TOKENS, 50)
    biases = [torch.randn(len(weight)) for weight in weights]
    layer = Linear(weights, biases, gather_output=gather_output, max_lora_rank=20)
    adapters = [mixed((24, 50)), [None] * 5, mixed((7, 50))]

    def forward(x, params):
        qkv = layer(x, params)
        return qkv, *qkv.split()

    whole, *parts = session.run(forward, x, params_for(session, layer, *adapters))
    expected = [linear(x, *module) for module in zip(weights, biases, adapters, strict=True)]
    assert_close(whole, torch.cat(expected, 1))
    for part, reference in zip(parts, expected, strict=True):
        assert_close(part, reference)


@pytest.mark.parametrize("gather_output", [False, True])
@pytest.mark.parametrize("with_adapters", [False, True])
def test_a_gated_mlp(session, gather_output, with_adapters):
    gate, up, down, x = matrix(*SHAPE), matrix(*SHAPE), matrix(50, 37), torch.randn(TOKENS, 50)
    first, second = ColumnLinear([gate, up], gather_output=gather_output, max_lora_rank=20), RowLinear(down)
    adapters = [mixed(weight.shape) if with_adapters else None for weight in (gate, up, down)]
    one = params_for(session, first, *adapters[:2]) if with_adapters else None
    two = params_for(session, second, adapters[2]) if with_adapters else None
    y = session.run(lambda x: second(silu_mul(first(x, one)), two), x)
    inner = functional.silu(linear(x, gate, None, adapters[0])) * linear(x, up, None, adapters[1])
    assert_close(y, linear(inner, down, None, adapters[2]))


@both_kinds
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_dtype_casts_the_weight_and_the_input(session, kind, dtype):
    x, weight, bias, adapters = torch.randn(TOKENS, 50), matrix(*SHAPE), torch.randn(37), mixed(SHAPE)
    layer = kind(weight, bias, dtype=dtype, max_lora_rank=20)
    y = session.run(layer, x, params_for(session, layer, adapters))
    assert_close(y, linear(x, weight, bias, adapters), dtype)
    strict = kind(weight.to(dtype), strict_dtype=True)
    assert_close(session.run(strict, x.to(dtype)), linear(x, weight), dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_deep_gemm_for_few_tokens_and_for_many(session, dtype):
    """The GPU engines split its depth for the few."""
    weight, adapter = matrix(40, 2048).to(dtype), Adapter.random((40, 2048), 8, dora=True)
    layer = ColumnLinear(weight, max_lora_rank=8)
    params = params_for(session, layer, [adapter], types=[0])
    for tokens in (3, 50, 200, 260):
        x = torch.randn(tokens, 2048).to(dtype)
        y = session.run(layer, x, dataclasses.replace(params, host_context_lengths=[tokens]))
        assert_close(y, linear(x, weight, None, [adapter], [tokens]), dtype)


def test_float16_gemms_accumulate_in_float32(session):
    x, weight = torch.rand(3, 8192).half(), torch.rand(32, 8192).half()
    y = session.run(ColumnLinear(weight), x)
    torch.testing.assert_close(y.double(), linear(x, weight), rtol=torch.finfo(torch.float16).eps, atol=0)


@pytest.mark.parametrize(("bias", "extra", "residual", "norm"), list(itertools.product([False, True], repeat=4)))
def test_all_reduce_params(session, bias, extra, residual, norm):
    x, weight, added, adapters = torch.randn(TOKENS, 50), matrix(*SHAPE), torch.randn(TOKENS, 37), mixed(SHAPE)
    bias, extra, norm = (torch.randn(37) if wanted else None for wanted in (bias, extra, norm))
    layer = RowLinear(weight, bias, max_lora_rank=20)
    params = params_for(session, layer, adapters)
    result = session.run(
        lambda x, added: layer(x, params, AllReduceParams(extra, added if residual else None, norm, eps=0.1)), x, added
    )
    h = linear(x, weight, bias, adapters) + (0 if extra is None else extra) + (added if residual else 0)
    if norm is not None:
        normed, result = result
        assert_close(normed, functional.rms_norm(h, [37], norm.double(), 0.1))
    assert_close(result, h)


@pytest.mark.parametrize("group", [[0], [2], [0, 2], [2, 1]])
def test_a_group_that_is_a_subset_of_the_ranks(sessions, group):
    session, x, weights = sessions("cpu-3"), torch.randn(TOKENS, 50), [matrix(50, 50), matrix(*SHAPE), matrix(50, 37)]
    everyone = ColumnLinear(weights[0])
    up, down = ColumnLinear(weights[1], tp_group=group, gather_output=False), RowLinear(weights[2], tp_group=group)
    adapters = [mixed(weight.shape) for weight in weights]
    params = [params_for(session, *pair) for pair in zip((everyone, up, down), adapters, strict=True)]

    def forward(x):
        inner = everyone(x, params[0])
        return down(up(inner, params[1]), params[2]) + everyone(inner, params[0])

    inner = linear(x, weights[0], None, adapters[0])
    expected = linear(linear(inner, weights[1], None, adapters[1]), weights[2], None, adapters[2])
    assert_close(session.run(forward, x), expected + linear(inner, weights[0], None, adapters[0]))


def test_layers_given_one_weight_share_it_and_keep_their_own_adapters(session):
    x, weight, bias = torch.randn(TOKENS, 50), matrix(50, 50), torch.randn(50)
    first, second, adapters = ColumnLinear(weight, bias), ColumnLinear(weight), [mixed((50, 50)), mixed((50, 50))]
    one, two = params_for(session, first, adapters[0]), params_for(session, second, adapters[1])
    y = session.run(lambda x: second(first(x, one), two), x)
    assert_close(y, linear(linear(x, weight, bias, adapters[0]), weight, None, adapters[1]))


def test_a_shared_weight_is_stored_once(sessions):
    session, weight = sessions("cpu-local"), matrix(41, 41)
    session.run(lambda x: ColumnLinear(weight)(ColumnLinear(weight, torch.ones(41))(x)), torch.randn(2, 41))
    assert sum(stored.shape == weight.shape for stored in session.runner._weights.values()) == 1


def test_a_layer_keeps_the_weight_that_it_was_given(sessions):
    weight, x = matrix(*SHAPE), torch.randn(2, 50)
    layer, expected = ColumnLinear(weight), linear(x, weight)
    weight.zero_()
    assert_close(sessions("cpu-local").run(layer, x), expected)


@pytest.mark.parametrize(("transa", "transb", "plugin"), list(itertools.product([False, True], repeat=3)))
def test_gemm(session, transa, transb, plugin):
    for rows, depth in ((7, 7), (300, 7), (7, 20)):
        a, b = torch.randn(rows, depth), torch.randn(depth, 9)
        operands = a.T if transa else a, b.T if transb else b
        y = session.run(lambda a, b: gemm(a, b, transa=transa, transb=transb, plugin=plugin), *operands)
        assert_close(y, a.double() @ b.double())


def test_gemm_of_a_value_with_itself_and_of_a_padded_one(session):
    x, padded = torch.randn(6, 9), torch.randn(2, 5, 6)
    y = session.run(lambda x, padded: gemm(padded, gemm(x, x, transb=True, plugin=False), plugin=False), x, padded)
    assert_close(y, padded.double() @ x.double() @ x.double().T)


def rounded(x, scale):
    return (x / scale).clamp(-448, 448).to(FP8)


@both_kinds
@pytest.mark.parametrize("route", ["auto", "overlapped", "low-latency", "general", "dequantize"])
@pytest.mark.parametrize("already_fp8", [False, True])
def test_static_fp8(session, kind, route, already_fp8):
    """The operands lie on FP8's grid, so the layer adds no error of its own."""
    x8, weight8 = rounded(torch.randn(TOKENS, 50), 2**-5), rounded(matrix(*SHAPE), 2**-9)
    x, weight, bias, adapters = x8.float() * 2**-5, weight8.float() * 2**-9, torch.randn(37), mixed(SHAPE)
    scales = Fp8Params(2**-9, 2**-5, route)
    layer = kind(weight8 if already_fp8 else weight, bias, dtype="float16", use_fp8=scales, max_lora_rank=20)
    y = session.run(layer, x8 if already_fp8 else x, params_for(session, layer, adapters))
    assert_close(y, linear(x, weight, bias, adapters), torch.float16)


def test_the_overlapped_route_cuts_a_long_batch_across_its_requests(sessions):
    session, adapters, lengths = sessions("cpu-2"), mixed(SHAPE), [100, 1, 150, 1, 48]
    x, weight = rounded(torch.randn(300, 50), 2**-5).float() * 2**-5, rounded(matrix(*SHAPE), 2**-9).float() * 2**-9
    layer = RowLinear(weight, use_fp8=Fp8Params(2**-9, 2**-5, "overlapped"))
    y = session.run(layer, x, params_for(session, layer, adapters, lengths=lengths))
    assert_close(y, linear(x, weight, None, adapters, lengths))


@both_kinds
def test_dynamic_fp8_rounds_by_about_a_sixteenth(session, kind):
    x, weight = torch.randn(TOKENS, 50), matrix(*SHAPE)
    y, exact = session.run(kind(weight, dtype="float16", use_fp8=True), x), linear(x, weight)
    assert 2**-7 < (y - exact).norm() / exact.norm() < 2**-4
