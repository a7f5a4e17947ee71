"""Bad arguments are refused on the driver, by name, and the ranks go on."""

import dataclasses
import os
import signal

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.layers import LENGTHS, TOKENS, TYPES, Adapter, assert_close, linear, matrix, mixed, params_for
from tp_runtime import AdapterError, ConfigError, RankError, RequestError, TpRuntimeError
from tp_runtime.toolkit import (
    AllReduceParams,
    ColumnLinear,
    Dora,
    Fp8Params,
    Lora,
    LoraParams,
    LoraRuntimeParams,
    RowLinear,
    Session,
    gemm,
    silu_mul,
)

W, X = matrix(12, 10), torch.randn(TOKENS, 10)
LAYER = ColumnLinear(W, max_lora_rank=8)
FP8 = torch.float8_e4m3fn


@pytest.fixture
def ranks(sessions):
    session = sessions("cpu-2")
    yield session
    assert_close(session.run(LAYER, X), linear(X, W))


def everyone(rank, pointers, **changes):
    return dataclasses.replace(LoraRuntimeParams([[rank] * 5], [[pointers] * 5], TYPES, LENGTHS), **changes)


def test_pointers_that_the_pool_does_not_own(ranks, sessions):
    adapter = Adapter.random(W.shape, 4, dora=True)
    (a, b, gain), freed = adapter.load(ranks, LAYER).pointers, adapter.load(ranks, LAYER).pointers
    foreign = adapter.load(sessions("cpu-local"), LAYER).pointers
    ranks.free(*freed, 0)
    for pointers in ((0, 0, 0), (a + 16, b, 0), (a, b, gain + 16), (a, -1, 0), (W.data_ptr(), b, 0), freed, foreign):
        with pytest.raises(AdapterError, match=r"request 0 in module 0 .* does not own"):
            ranks.run(LAYER, X, everyone(4, pointers))
    with pytest.raises(AdapterError, match="does not own"):
        ranks.free(a, freed[0])
    assert_close(ranks.run(LAYER, X, everyone(4, (a, b, gain))), linear(X, W, None, [adapter] * 5))


def test_pointers_that_do_not_fit_the_call(ranks):
    adapter = Adapter.random(W.shape, 4)
    a, b, _ = pointers = adapter.load(ranks, LAYER).pointers
    cases = {
        "loaded as B": (LAYER, everyone(4, (b, a, 0))),
        "loaded as A": (LAYER, everyone(4, (a, b, a))),
        "rank 8, but its A was loaded with rank 4": (LAYER, everyone(8, pointers)),
        "rank 9, outside 0 to the layer's max_lora_rank=8": (LAYER, everyone(9, pointers)),
        "rank -1": (LAYER, everyone(-1, pointers)),
        "max_lora_rank=2": (ColumnLinear(W, max_lora_rank=2), everyone(4, pointers)),
        "weight_index is 1, but the A .* stacks 1": (LAYER, everyone(4, pointers, weight_index=1)),
        "this layer has float32 inputs 0:5 on rank 0, 5:10 on rank 1": (RowLinear(W), everyone(4, pointers)),
        "this layer has float32 outputs 0:7": (ColumnLinear(matrix(14, 10)), everyone(4, pointers)),
        "this layer has float16": (ColumnLinear(W, dtype="float16"), everyone(4, pointers)),
        "this layer has float32 inputs 0:10 on rank 1$": (ColumnLinear(W, tp_group=[1]), everyone(4, pointers)),
    }
    for message, (layer, params) in cases.items():
        with pytest.raises(AdapterError, match=message):
            ranks.run(layer, X, params)


@pytest.mark.parametrize(
    ("message", "x", "changes"),
    [
        ("has 19 tokens, but the requests have 20", X[1:], {}),
        ("has 20 tokens, but the requests have 65", X, {"host_request_types": [0] * 5}),
        ("has 20 tokens, but the requests have 14", X.view(5, 4, 10), {}),
        ("has 4 requests", X.view(4, 5, 10), {}),
        ("has 0 tokens", X[:0], {}),
        ("needs host_context_lengths", X, {"host_context_lengths": None}),
        ("negative length -5", X, {"host_context_lengths": [-5, 1, 21, 1, 2]}),
        ("host_context_lengths has 2 items, but needs 5", X, {"host_context_lengths": [10, 10]}),
        ("must hold integers", X, {"host_context_lengths": torch.tensor(LENGTHS).float()}),
        ("host_request_types holds 2", X, {"host_request_types": [0, 2, 0, 1, 0]}),
        ("one for each module", X, {"lora_ranks": [0] * 5}),
        ("has 1 pointers", X, {"lora_weights_pointers": [[[0]] * 5]}),
        ("weight_index is -1", X, {"weight_index": -1}),
    ],
)
def test_batches_that_do_not_add_up(ranks, message, x, changes):
    with pytest.raises(RequestError, match=message):
        ranks.run(LAYER, x, everyone(0, (0, 0, 0), **changes))


@pytest.mark.parametrize(
    ("message", "forward"),
    [
        ("strict_dtype", lambda x: ColumnLinear(W.half(), strict_dtype=True)(x)),
        (r"is float32 \(20, 12\) on ranks \[0, 1\], where float32 \(20, 10\)", lambda x: LAYER(LAYER(x))),
        ("use gather_output=True", lambda x: ColumnLinear(W.T)(ColumnLinear(W, gather_output=False)(x))),
        (r"on ranks \[1\], where", lambda x: ColumnLinear(W.T)(ColumnLinear(W, tp_group=[1])(x))),
        ("names rank 2", lambda x: ColumnLinear(W, tp_group=[0, 2])(x)),
        ("cannot be split over 2 ranks", lambda x: ColumnLinear(W[:1])(x)),
        ("cannot add", lambda x: x + LAYER(x)),
        ("cannot add", lambda x: LAYER(x) + ColumnLinear(W, gather_output=False)(x)),
        ("must be a Value", lambda x: x + X),
        ("must be a Value", lambda x: X),
        ("takes a Value", lambda x: LAYER(X)),
        ("gemm cannot multiply", lambda x: gemm(x, x)),
        ("gemm needs whole", lambda x: gemm(x, ColumnLinear(W, gather_output=False)(x), transa=True)),
        ("gate and up", lambda x: silu_mul(ColumnLinear(W, gather_output=False)(x))),
        ("the residual of RowLinear", lambda x: RowLinear(W)(x, None, AllReduceParams(residual=x))),
        ("norm_weight has 10 values", lambda x: RowLinear(W)(x, None, AllReduceParams(norm_weight=W[0]))),
        ("expected LoraRuntimeParams", lambda x: LAYER(x, LoraParams([], [], TYPES))),
        ("needs host_encoder_input_lengths", lambda x: LAYER(x, everyone(0, (0, 0)), is_cross_attention=True)),
    ],
)
def test_graphs_that_do_not_fit_together(ranks, message, forward):
    with pytest.raises(TpRuntimeError, match=message):
        ranks.run(forward, X)


def test_bad_inputs(ranks):
    kept = []
    ranks.run(lambda x: kept.append(x) or x, X)
    for message, x in {
        "float64": X.double(),
        "int64": X.long(),
        r"shape \(10,\)": X[0],
        "activation_scaling_factor": X.to(FP8),
        "at most 65536 rows": X[:1].expand(10**9, -1),
        "this call of Session.run": kept[0],
    }.items():
        with pytest.raises(RequestError, match=message):
            ranks.run(LAYER, x)


@pytest.mark.parametrize(
    ("message", "make"),
    [
        ("needs 2 dimensions", lambda: ColumnLinear(W[0])),
        ("floating-point", lambda: ColumnLinear(W.numpy())),
        ("same number of inputs", lambda: ColumnLinear([W, W.T])),
        ("cannot have biases", lambda: ColumnLinear([W, W], W[:, 0])),
        ("float64", lambda: RowLinear(W.double())),
        ("none twice", lambda: RowLinear(W, tp_group=[0, 0])),
        ("at most 1024", lambda: RowLinear(W, max_lora_rank=1025)),
        ("needs use_fp8", lambda: RowLinear(W.to(FP8), dtype="float16")),
        ("needs its weights_scaling_factor", lambda: RowLinear(W.to(FP8), dtype="float16", use_fp8=True)),
        ("positive", lambda: RowLinear(W, use_fp8=Fp8Params(float("nan")))),
        ("NaN or infinity", lambda: RowLinear(W / 0, use_fp8=True)),
        ("a width for each module", lambda: Lora(4, 4)),
        ("split=None", lambda: Dora([4], split="row")),
        ("engine='gpu' is invalid", lambda: Session(engine="gpu")),
    ],
)
def test_bad_layers(message, make):
    with pytest.raises(ConfigError, match=message):
        make()


def test_bad_adapters(ranks):
    a, b = matrix(4, 10), matrix(12, 4)
    for message, load in {
        r"needs \(\(4, 10\), \(12, 4\)\)": lambda: ranks.load_lora(LAYER, a, b.T),
        "rank 9, above": lambda: ranks.load_lora(LAYER, matrix(9, 10), matrix(12, 9)),
        "not finite in float16": lambda: ranks.load_lora(ColumnLinear(W.half()), a, b, scale=1e9),
        "no module 1": lambda: ranks.load_lora(LAYER, a, b, module=1),
        "needs a linear layer": lambda: ranks.load_lora(Lora(10, [12]), a, b, magnitude=torch.ones(12)),
        "needs 12 finite values": lambda: ranks.load_dora(LAYER, torch.ones(10)),
    }.items():
        with pytest.raises(AdapterError, match=message):
            load()


def test_lora_params_with_a_misspelt_key_or_a_missing_half():
    with pytest.raises(RequestError, match="<module>_lora_ranks"):
        LoraParams([{"attn_q": [0]}], [{}], [0])
    with pytest.raises(RequestError, match="attn_q"):
        LoraParams([{"attn_q_lora_ranks": [0]}], [{}], [0])
    with pytest.raises(RequestError, match="no layer 1"):
        LoraParams([{}], [{}], [0]).get_runtime_params(1, "attn_q")


def test_any_damage_to_the_parameters_gives_a_result_or_our_error(sessions):
    session = sessions("cpu-local")
    layer = ColumnLinear(W, max_lora_rank=20)
    good = params_for(session, layer, mixed(W.shape))
    leaves = st.none() | st.integers(-2, 21) | st.sampled_from([*good.lora_weights_pointers[0][0].tolist(), 0.5, "0"])
    junk = st.recursive(leaves, lambda inner: st.lists(inner, max_size=5) | inner.map(lambda item: [item] * 5))

    @settings(max_examples=150, derandomize=True, deadline=None, database=None)
    @given(st.sampled_from([field.name for field in dataclasses.fields(good)]), junk)
    def check(field, value):
        try:
            assert session.run(layer, X, dataclasses.replace(good, **{field: value})).isfinite().all()
        except (AdapterError, RequestError):
            assert session._cleanup

    check()


def test_a_dead_rank_ends_the_session_with_an_error(ray_session):
    with Session(engine="cpu") as session:
        group = session._ranks.func.__self__
        os.kill(group._handshakes[0].pid, signal.SIGKILL)
        with pytest.raises(RankError, match=r"rank 0 .* died"):
            session.run(LAYER, X)
        with pytest.raises(RankError, match="closed"):
            session.run(LAYER, X)
