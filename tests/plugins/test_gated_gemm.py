import dataclasses

import pytest
import torch

from tests.support.kernels import USUAL_SHAPES, adapter_table, check, make_batch, randn, widened
from tp_plugins.activation import ActAndMul
from tp_plugins.epilogue import Epilogue
from tp_plugins.gemm import Gemm, gated
from tp_plugins.gemm.gated import GatedGemm

LONG_SHAPES = {
    # Tiles with no adapter, with one and with several, whose slots come in no order.
    "mixed adapters": [(140, 0, 0), (258, 0, 1), (1, 9, 3), (1, 9, 0), (2, 9, 1), (231, 3, 3)],
    "one adapter": [(630, 0, 3)],
    "rank 24": [(1, 9, 1), (400, 0, 4), (230, 0, 3)],
}


@pytest.fixture
def operands(kernel_device, monkeypatch):
    if kernel_device.type == "cpu":
        monkeypatch.setattr(gated, "is_hopper", lambda device: True)
    elif not gated.is_hopper(kernel_device):
        pytest.skip("needs Hopper")
    monkeypatch.setattr(gated, "_MIN_WAVES", 1)

    def make(shape, width, depth, padded=False):
        monkeypatch.setitem(USUAL_SHAPES, "long", LONG_SHAPES.get(shape))
        table = adapter_table(kernel_device, depth, (width, width))
        batch, _ = make_batch("long" if shape in LONG_SHAPES else shape, table, padded=padded)
        batch = dataclasses.replace(batch, launcher=dataclasses.replace(batch.launcher, multiprocessors=2))
        x = randn(len(batch.tokens), depth, device=kernel_device, scale=0.3)
        x[len(batch.sequences.tokens) :] = torch.nan
        return batch, {"x": x, "weight": randn(2 * width, depth, device=kernel_device, scale=3 * depth**-0.5)}

    return make


def adapted(width, activation="silu", dora=True):
    return GatedGemm(Gemm(partials=True), Epilogue(0, (width, width), dora, ActAndMul(activation)))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("shape", ["mixed adapters", "one adapter"])
def test_one_kernel_applies_adapters_and_a_deferred_norm(operands, monkeypatch, shape):
    monkeypatch.delattr(Gemm, "launch")
    batch, inputs = operands(shape, 256, 72, padded=True)
    x_squares = 0.1 + torch.rand(len(batch.tokens), 3, device=batch.tokens.device)
    check(adapted(256), batch, x_squares=x_squares, **inputs)


@pytest.mark.parametrize("plugin", [adapted(256, "gelu_tanh", dora=False), GatedGemm(Gemm(), ActAndMul())])
def test_one_kernel_without_dora_or_without_adapters(operands, monkeypatch, plugin):
    monkeypatch.delattr(Gemm, "launch")
    batch, inputs = operands("mixed adapters", 256, 32)
    check(plugin, batch, **inputs)


@pytest.mark.parametrize(("shape", "width"), [("usual-few", 128), ("rank 24", 128), ("mixed adapters", 13)])
def test_other_batches_take_the_gemm_and_then_its_epilogue(operands, monkeypatch, shape, width):
    monkeypatch.delattr(GatedGemm, "_launch_one_kernel")
    batch, inputs = operands(shape, width, 32)
    check(adapted(width), batch, **inputs)


@pytest.mark.gpu
def test_at_a_published_size_one_kernel_is_as_exact_as_two(operands, kernel_device, monkeypatch):
    if kernel_device.type != "cuda":
        pytest.skip("too large for the interpreter")
    (batch, inputs), plugin = operands("mixed adapters", 14336, 4096), adapted(14336)
    (expected,) = plugin.reference(widened(batch), {role: x.float() for role, x in inputs.items()})
    (one,) = plugin.run(batch, inputs)
    monkeypatch.setattr(gated, "_MIN_WAVES", 1 << 30)
    (two,) = plugin.run(batch, inputs)
    assert not torch.equal(one, two)
    assert ((one - expected).norm(dim=1) <= 1.05 * (two - expected).norm(dim=1)).all()
