import dataclasses

import pytest
import torch

from tests.support.kernels import USUAL_SHAPES, adapter_table, check, make_batch, randn
from tp_plugins.activation import ActAndMul
from tp_plugins.epilogue import Epilogue
from tp_plugins.gemm import Gemm, gated
from tp_plugins.gemm.gated import GatedGemm

# Tiles with no adapter, with one and with several, whose slots come in no order.
LONG_SHAPES = {
    "rank-16": [(140, 0, 0), (258, 0, 1), (1, 9, 3), (1, 9, 0), (2, 9, 1), (131, 3, 3)],
    "rank-32": [(1, 9, 1), (300, 0, 4), (230, 0, 3)],
    "rank-64": [(1, 9, 4), (260, 0, 5), (270, 0, 1)],
}


@pytest.fixture
def operands(kernel_device, monkeypatch):
    def make(shape, width, depth, one_kernel=True, padded=False):
        monkeypatch.setattr(gated, "_MIN_TOKENS", 256 if one_kernel else 1024)
        if kernel_device.type == "cpu":
            monkeypatch.setattr(gated, "is_hopper", lambda device: True)
        elif one_kernel and not gated.is_hopper(kernel_device):
            pytest.skip("needs Hopper")
        monkeypatch.setitem(USUAL_SHAPES, "long", LONG_SHAPES.get(shape))
        table = adapter_table(kernel_device, depth, (width, width))
        batch, _ = make_batch("long" if shape in LONG_SHAPES else shape, table, padded=padded)
        batch = dataclasses.replace(batch, launcher=dataclasses.replace(batch.launcher, multiprocessors=3))
        x = randn(len(batch.tokens), depth, device=kernel_device)
        x[len(batch.sequences.tokens) :] = torch.nan
        assert gated._takes_one_kernel(batch, x, x.new_empty(0, width)) == one_kernel
        return batch, {"x": x, "weight": randn(2 * width, depth, device=kernel_device, scale=depth**-0.5)}

    return make


def adapted(width, activation="silu", dora=True):
    return GatedGemm(Gemm(partials=True), Epilogue(0, (width, width), dora, ActAndMul(activation)))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("shape", LONG_SHAPES)
@pytest.mark.parametrize(("width", "depth"), [(136, 72), pytest.param(3584, 4096, marks=pytest.mark.gpu)])
def test_one_kernel_applies_every_adapter_of_a_tile_and_a_deferred_norm(operands, shape, width, depth):
    batch, inputs = operands(shape, width, depth, padded=True)
    x_squares = 0.1 + torch.rand(len(batch.tokens), 3, device=batch.tokens.device)
    check(adapted(width), batch, x_squares=x_squares, **inputs)


@pytest.mark.parametrize("plugin", [adapted(40, "gelu_tanh", dora=False), GatedGemm(Gemm(), ActAndMul())])
def test_one_kernel_without_dora_or_without_adapters(operands, plugin):
    batch, inputs = operands("rank-16", 40, 32)
    check(plugin, batch, **inputs)


@pytest.mark.parametrize(("shape", "width"), [("usual-few", 40), ("prefill", 40), ("rank-16", 13)])
def test_other_batches_take_the_gemm_and_then_its_epilogue(operands, shape, width):
    batch, inputs = operands(shape, width, 32, one_kernel=False)
    check(adapted(width), batch, **inputs)
