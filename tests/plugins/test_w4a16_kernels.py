import dataclasses
import functools

import pytest
import torch

from tests.support.kernels import USUAL_SHAPES, adapter_table, assert_close, check, make_batch, randn
from tp_plugins.epilogue import Epilogue
from tp_plugins.tensors import name_of
from tp_plugins.w4a16_gemm import W4A16Gemm
from tp_plugins.w4a16_gemm.adapted import AdaptedW4A16Gemm
from tp_plugins.w4a16_gemm.packing import pack, pack_groups
from tp_plugins.w4a16_gemm.tiling import FUSED_TOKENS

# Tokens, outputs, stored inputs, the group size, and how many of those inputs are padding in a shuffled order.
SIZES = [
    (1, 70, 2208, 32, 37), (1, 32, 2048, 128, None), (2, 13, 192, 64, None), (5, 70, 1120, 32, None),
    (40, 64, 1024, 128, 0), (130, 70, 320, 64, 5), (FUSED_TOKENS + 1, 21, 640, 128, 9),
]  # fmt: skip
LARGE = [
    (1, 2500, 14336, 128, None), (2, 6144, 4096, 32, 0), (16, 2048, 11008, 64, None), (64, 17024, 1024, 128, None),
    (128, 5001, 2208, 32, 7), (256, 4096, 4096, 128, None), (300, 4096, 4096, 128, None), (2500, 1040, 4096, 64, None),
]  # fmt: skip


@pytest.fixture
def rand(kernel_device):
    return functools.partial(randn, device=kernel_device)


@pytest.fixture
def batch(kernel_device):
    return make_batch("decode", adapter_table(kernel_device))[0]


def operands(device, width, depth, group_size, padding=None):
    """The plugin's weights, and the matrix that they stand for."""
    codes, zeros = torch.randint(16, (width, depth)), torch.randint(16, (width, depth // group_size))
    scales = (torch.randn(zeros.shape) / (6 * depth**0.5)).half()
    inputs = {"qweight": pack(codes.to(torch.uint8)), "groups": pack_groups(scales, zeros)}
    dense = (codes - zeros.repeat_interleave(group_size, 1)) * scales.float().repeat_interleave(group_size, 1)
    if padding is not None:
        order = torch.randperm(depth)
        inputs["order"], dense = order.clamp(max=depth - padding).int(), dense[:, order.argsort()[: depth - padding]]
    return {role: tensor.to(device) for role, tensor in inputs.items()}, dense.to(device)


@pytest.mark.parametrize(
    ("tokens", "width", "depth", "group_size", "padding"),
    SIZES + [pytest.param(*size, marks=pytest.mark.gpu) for size in LARGE],
)
def test_every_kernel_gives_the_dense_product(kernel_device, batch, rand, tokens, width, depth, group_size, padding):
    weights, dense = operands(kernel_device, width, depth, group_size, padding)
    for dtype, partials in {(rand(1).dtype, True), (torch.float16, True), (torch.float32, False)}:
        op, x = W4A16Gemm(name_of(dtype), dense.shape[1], partials=partials), rand(tokens, dense.shape[1], dtype=dtype)
        for (y,) in (op.run(batch, weights | {"x": x}), op.reference(batch, weights | {"x": x})):
            assert_close(y.float().sum(1) if y.dim() == 3 else y, x.float() @ dense.T, dtype)
        assert_close(op.dense_rows(weights, 3, width), dense[3:], dtype)


@pytest.mark.parametrize("tokens", [5, 20])
def test_the_tiles_for_cards_with_little_shared_memory_give_it_too(kernel_device, batch, rand, tokens):
    (weights, dense), x = operands(kernel_device, 70, 1120, 32), rand(tokens, 1120)
    batch = dataclasses.replace(batch, launcher=dataclasses.replace(batch.launcher, roomy=False))
    (y,) = W4A16Gemm(name_of(x.dtype), 1120, partials=True).run(batch, weights | {"x": x})
    assert_close(y.float().sum(1), x.float() @ dense.T, x.dtype)


@pytest.mark.parametrize("size", [1e-3, 1, 3e3])
def test_one_token_keeps_its_precision_beside_outliers_and_zeros(kernel_device, batch, rand, size):
    weights, dense = operands(kernel_device, 48, 4096, 128)
    x = rand(1, 4096, scale=size / 1000)
    x[0, 100::512], x[0, 1024:1200], x[0, 7] = size, 0, -4 * size
    (y,) = W4A16Gemm(name_of(x.dtype), 4096, partials=True).run(batch, weights | {"x": x})
    exact, with_rounded_weights = x.float() @ dense.T, x.float() @ dense.to(x.dtype).float().T
    assert (y.sum(1) - exact).norm() <= (with_rounded_weights - exact).norm()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_spoils_its_own_row_alone(kernel_device, batch, rand, value):
    (weights, dense), x = operands(kernel_device, 16, 128, 128), rand(2, 128)
    x[1, 77] = value
    (y,) = W4A16Gemm(name_of(x.dtype), 128, partials=True).run(batch, weights | {"x": x})
    assert_close(y[0, 0], x[0].float() @ dense.T, x.dtype)
    assert not y[1].isfinite().any()


@pytest.mark.parametrize("shape", ["one", "usual-one", "usual-few", "usual-mixed"])
@pytest.mark.parametrize(("depth", "padding"), [(96, 6), (2112, None), pytest.param(14336, 0, marks=pytest.mark.gpu)])
def test_the_gemm_and_its_adapters_as_one_plugin(kernel_device, rand, monkeypatch, shape, depth, padding):
    monkeypatch.setitem(USUAL_SHAPES, "usual-one", [(1, 9, 3)])
    widths, (weights, dense) = (40, 13), operands(kernel_device, 53, depth, 32, padding)
    batch, _ = make_batch(shape, adapter_table(kernel_device, dense.shape[1], widths))
    x = rand(len(batch.tokens), dense.shape[1])
    op = AdaptedW4A16Gemm(W4A16Gemm(name_of(x.dtype), x.shape[1], partials=True), Epilogue(0, widths))
    check(op, batch, x=x, **weights)
