import functools

import msgspec
import pytest
import torch

from tests.support.kernels import adapter_table, assert_close, check, make_batch, model_dtype, randn
from tp_plugins.epilogue import Epilogue
from tp_plugins.errors import ModelError
from tp_plugins.fp8_gemm import Fp8Gemm
from tp_plugins.norm import RmsNorm
from tp_plugins.qserve_gemm import QServeGemm
from tp_plugins.qserve_gemm.adapted import AdaptedQServeGemm
from tp_plugins.qserve_gemm.packing import pack, pack_groups
from tp_plugins.quantize import FP8, Dequantize, Quantize, padded_depth, to_fp8
from tp_plugins.registry import AnyPlugin
from tp_plugins.tensors import name_of
from tp_workers.weights.matrices.w4a8 import round_to_nearest

ROUNDINGS = {
    "token": Quantize("fp8"),
    "static": Quantize("fp8"),
    "group": Quantize("fp8", grouped=True),
    "int8": Quantize("int8"),
}
# Tokens, outputs, inputs, and the first input's place in its group.
SIZES = [(1, 70, 90, 0), (3, 13, 4200, 50), (19, 200, 1100, 0), (64, 128, 1024, 0), (260, 144, 300, 100)]
LARGE = [(1, 4096, 14336, 0), (4, 6144, 4096, 0), (100, 4096, 4096, 0), (200, 4096, 4096, 0), (2500, 1040, 4096, 0)]
every_size = pytest.mark.parametrize(
    ("tokens", "width", "depth", "offset"), SIZES + [pytest.param(*size, marks=pytest.mark.gpu) for size in LARGE]
)


@pytest.fixture
def rand(kernel_device):
    return functools.partial(randn, device=kernel_device)


@pytest.fixture
def batch(kernel_device):
    return make_batch("decode", adapter_table(kernel_device))[0]


def rounding_inputs(name, x):
    return {"x": x} | ({"input_scale": torch.tensor([0.004], device=x.device)} if name == "static" else {})


def assert_same_rounding(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours.float(), theirs.float(), rtol=1e-6, atol=0)


def check_gemm(op, batch, inputs, dtype):
    (expected,) = msgspec.structs.replace(op, dtype="float32").reference(batch, inputs)
    (actual,) = op.run(batch, inputs)
    assert_close(actual.float().sum(1) if actual.dim() == 3 else actual, expected, dtype)


@pytest.mark.parametrize("name", ROUNDINGS)
@pytest.mark.parametrize(("depth", "offset"), [(90, 0), (577, 100), (4096, 0)])
def test_activations_round_as_the_reference_does(batch, rand, name, depth, offset):
    op = msgspec.structs.replace(ROUNDINGS[name], offset=offset)
    x = rand(5, depth) * torch.logspace(-5, 1, depth).to(rand(1))
    x[3] = 0
    assert_same_rounding(op.run(batch, rounding_inputs(name, x)), op.reference(batch, rounding_inputs(name, x)))


def test_activations_past_the_range_saturate(batch, rand):
    x = torch.tensor([[1e4, -1e4, 1.0, float("inf")]]).to(rand(1))
    for how in (Quantize("fp8").run, Quantize("fp8").reference):
        codes, _ = how(batch, {"x": x, "input_scale": torch.ones(1, device=x.device)})
        assert codes[0, :4].float().tolist() == [448, -448, 1, 448]


def test_every_fp8_code_survives_widening_and_rounding(batch, kernel_device):
    codes = torch.tensor([[c for c in range(256) if c % 128 != 127]], dtype=torch.uint8).view(FP8).to(kernel_device)
    inputs = {"x": codes, "input_scale": torch.tensor([0.37], device=kernel_device)}
    op = Dequantize(name_of(model_dtype(kernel_device)))
    (wide,) = op.run(batch, inputs)
    assert torch.equal(wide, op.reference(batch, inputs)[0])
    assert torch.equal(Quantize("fp8").run(batch, inputs | {"x": wide})[0][:, :254].float(), codes.float())


@pytest.mark.parametrize("name", ROUNDINGS)
@pytest.mark.parametrize("depth", [40, 577])
def test_a_norm_rounds_its_own_output(batch, rand, name, depth):
    inputs = rounding_inputs(name, rand(5, depth)) | {"weight": rand(depth), "residual": rand(5, depth)}
    normed, summed, *rounded = RmsNorm(2, 1e-5, ROUNDINGS[name]).run(batch, inputs)
    for ours, theirs in zip((normed, summed), RmsNorm(2, 1e-5).reference(batch, inputs), strict=True):
        assert_close(ours, theirs, ours.dtype)
    assert_same_rounding(rounded, ROUNDINGS[name].reference(batch, inputs | {"x": normed}))


@pytest.mark.parametrize("name", ROUNDINGS)
@pytest.mark.parametrize(("depth", "offset"), [(171, 30), (14336, 0)])
def test_the_activation_rounds_its_own_output(batch, rand, name, depth, offset):
    op, y = msgspec.structs.replace(ROUNDINGS[name], offset=offset, gated="silu"), rand(5, 2 * depth)
    codes, *rest = op.run(batch, rounding_inputs(name, y))
    expected_codes, *expected_rest = op.reference(batch, rounding_inputs(name, y.float()))
    apart = (codes.view(torch.int8).int() - expected_codes.view(torch.int8).int()).abs()
    assert apart.max() <= 1 and apart.float().mean() < 0.002  # the two sigmoids may part a tie differently
    torch.testing.assert_close(rest[0], expected_rest[0], rtol=1e-5, atol=0)


def fp8_operands(batch, rand, name, tokens, width, depth, offset, blocks):
    padded, x = padded_depth(offset, depth), rand(tokens, depth)
    weight = torch.nn.functional.pad(rand(width, depth, scale=100), (offset, padded - offset - depth))
    scales = (0.5 + torch.rand(padded // 128 if blocks else 1, width, device=x.device)) / 1000
    inputs = {"x": x, "weight": to_fp8(weight), "weight_scales": scales}
    if name is not None:
        op = msgspec.structs.replace(ROUNDINGS[name], offset=offset)
        inputs.update(zip(op.roles, op.reference(batch, rounding_inputs(name, x)), strict=True))
    return inputs


@every_size
@pytest.mark.parametrize(("name", "blocks"), [("token", False), ("group", True), (None, True)])
def test_the_fp8_routes_match_the_reference(batch, rand, name, blocks, tokens, width, depth, offset):
    inputs, dtype = fp8_operands(batch, rand, name, tokens, width, depth, offset, blocks), rand(1).dtype
    for route in ("low-latency", "general", "dequantize") if name else ("auto",):
        check_gemm(Fp8Gemm(name_of(dtype), depth, offset, route, partials=True), batch, inputs, dtype)


@pytest.mark.parametrize(("name", "blocks"), [("static", False), ("token", True), ("group", False), (None, False)])
def test_fp8_scales_of_weights_and_activations_combine_freely(batch, rand, name, blocks):
    inputs, dtype = fp8_operands(batch, rand, name, 7, 50, 1100, 30, blocks), rand(1).dtype
    check_gemm(Fp8Gemm(name_of(dtype), 1100, 30), batch, inputs, dtype)


def qserve_operands(batch, rand, grouped, tokens, width, depth, offset):
    rows = round_to_nearest(rand(width, padded_depth(offset, depth), dtype=torch.float32, scale=0.1), grouped)
    inputs = {"weight": pack(rows.codes), "s1_scales": rows.scales}
    inputs |= {"groups": pack_groups(rows.steps, rows.floors)} if grouped else {"s1_szeros": rows.zeros}
    rounding = Quantize("int8", offset=offset)
    inputs.update(zip(rounding.roles, rounding.reference(batch, {"x": rand(tokens, depth) + 0.3}), strict=True))
    return inputs


@every_size
@pytest.mark.parametrize("grouped", [False, True])
def test_qserve_matches_the_reference(batch, rand, grouped, tokens, width, depth, offset):
    inputs = qserve_operands(batch, rand, grouped, tokens, width, depth, offset)
    for dtype, partials in ((rand(1).dtype, True), (torch.float16, False)):
        check_gemm(QServeGemm(name_of(dtype), depth, offset, partials=partials), batch, inputs, dtype)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(
    ("tokens", "width", "depth"), [(9, 70, 2100), (40, 70, 600), pytest.param(130, 17000, 1100, marks=pytest.mark.gpu)]
)
def test_qserve_with_a_last_step_or_split_that_is_partly_empty(batch, rand, grouped, tokens, width, depth):
    inputs, dtype = qserve_operands(batch, rand, grouped, tokens, width, depth, 0), rand(1).dtype
    check_gemm(QServeGemm(name_of(dtype), depth, partials=True), batch, inputs, dtype)


@pytest.mark.parametrize("shape", ["usual-few", "one", "usual-mixed"])
@pytest.mark.parametrize("depth", [90, 1100, pytest.param(14336, marks=pytest.mark.gpu)])
def test_a_w4a8_gemm_and_its_adapters_as_one_plugin(kernel_device, rand, shape, depth):
    widths = (40, 13)
    batch, _ = make_batch(shape, adapter_table(kernel_device, depth, widths))
    operands = qserve_operands(batch, rand, True, len(batch.tokens), sum(widths), depth, 0)
    operands["s1_scales"] /= 0.1 * depth**0.5  # so that the adapters matter as much as the GEMM
    x = rand(len(batch.tokens), depth)
    op = AdaptedQServeGemm(QServeGemm(name_of(x.dtype), depth, partials=True), Epilogue(0, widths))
    check(op, batch, **operands | {"codes": operands["x"], "x": x})


def test_a_serialised_qserve_plugin_checks_its_version():
    op = QServeGemm("bfloat16", 576, 64)
    saved = msgspec.to_builtins(op)
    assert msgspec.convert(saved, AnyPlugin) == op
    with pytest.raises(ModelError, match="saved as version 0, not 1"):
        msgspec.convert(saved | {"version": 0}, AnyPlugin)
