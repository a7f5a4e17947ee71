"""The forms of the operators that Llama does not use. The model tests hold their references to transformers."""

import dataclasses
import functools

import pytest
import torch

from tests.support.kernels import adapter_table, check, make_batch, randn
from tests.support.operators import ROPES, rope_inputs
from tp_plugins.activation import ActAndMul, Gate
from tp_plugins.adapter_table import ModuleWeights
from tp_plugins.attention import PagedAttention
from tp_plugins.batch import BLOCK_SIZE
from tp_plugins.embedding import Embedding
from tp_plugins.epilogue import Epilogue
from tp_plugins.norm import MeanSquares, RmsNorm
from tp_plugins.soft_cap import SoftCap


@pytest.fixture
def rand(kernel_device):
    return functools.partial(randn, device=kernel_device)


def on_one_multiprocessor(batch):
    """So that a thread block sweeps several chunks."""
    return dataclasses.replace(batch, launcher=dataclasses.replace(batch.launcher, multiprocessors=1))


@pytest.mark.parametrize("shape", ["usual-few", "mixed"])
@pytest.mark.parametrize("form", ROPES)
def test_rope(kernel_device, rand, form, shape):
    rope = ROPES[form].rope
    table = adapter_table(kernel_device, 90, (*rope.widths, 8, 8)[:3])
    batch, blocks = make_batch(shape, table, padded=True)
    inputs = rope_inputs(ROPES[form], len(batch.tokens), blocks, kernel_device)
    saved = {
        3 + i: ModuleWeights(weight=-inputs[role]) for i, role in enumerate(("q_norm", "k_norm")) if role in inputs
    }
    table.assign(1, {0: table.get(1, 0)} | saved)
    written = [role for role in ("keys", "values") if role in inputs]
    plugin = Epilogue(0, rope.widths, tail=rope)
    check(plugin, on_one_multiprocessor(batch), written, x=rand(len(batch.tokens), 90, scale=0.3), **inputs)


@pytest.mark.parametrize(
    ("settings", "roles"),
    [
        ({"offset": 1.0}, ("post_weight", "residual", "weight")),
        ({}, ("bias", "post_weight", "residual", "layer_scale", "weight")),
        ({}, ("post_weight", "residual")),
        ({"scale": 0.22}, ("bias", "residual", "weight")),
        ({"scale": 0.7, "groups": 3}, ("bias", "post_weight", "residual")),
    ],
)
def test_norm(kernel_device, rand, settings, roles):
    norm, table = RmsNorm(2, 1e-5, post_module=1, **settings), adapter_table(kernel_device)
    width = 579 // norm.groups
    table.assign(1, {2: ModuleWeights(weight=rand(width))})
    table.assign(2, {1: ModuleWeights(weight=rand(width))})
    batch, _ = make_batch("decode", table)
    shapes = {"residual": (5, 579), "bias": (579,), "layer_scale": (1,), "weight": (width,), "post_weight": (width,)}
    check(norm, batch, x=rand(5, 579), **{role: rand(*shapes[role]) for role in roles})


def test_mean_squares(kernel_device, rand):
    batch, _ = make_batch("decode", adapter_table(kernel_device))
    check(MeanSquares((96, 24), (288, 48)), batch, x=rand(5, 144))


@pytest.mark.parametrize("shape", ["usual-few", "mixed"])
@pytest.mark.parametrize(
    ("tail", "widths"),
    [(ActAndMul("gelu_tanh"), (85, 85)), (Gate("gelu_tanh", 150), (150,)), (None, (300, 128, 5, 130))],
)
def test_epilogue(kernel_device, rand, shape, tail, widths):
    batch, _ = make_batch(shape, adapter_table(kernel_device, 90, widths), padded=True)
    tokens = len(batch.tokens)
    inputs = {"x": rand(tokens, 90, scale=0.3), "y": rand(tokens, 2, sum(widths), dtype=torch.float32)}
    check(Epilogue(0, widths, tail=tail), on_one_multiprocessor(batch), up=rand(tokens, 450), **inputs)


@pytest.mark.parametrize("gate", [Gate("sigmoid"), Gate("gelu_tanh", 7)], ids=str)
def test_gate(kernel_device, rand, gate):
    batch, _ = make_batch("decode", adapter_table(kernel_device))
    check(gate, batch, y=rand(5, 1100, scale=30), up=rand(5, 1107))


@pytest.mark.parametrize("plugin", [SoftCap(cap=30.0), SoftCap(scale=0.125), SoftCap(2.0, 0.5)], ids=str)
def test_soft_cap(kernel_device, rand, plugin):
    batch, _ = make_batch("decode", adapter_table(kernel_device))
    check(plugin, batch, x=rand(5, 2100, dtype=torch.float32, scale=8))


def test_scaled_embedding(kernel_device, rand):
    batch, _ = make_batch("decode", adapter_table(kernel_device))
    check(Embedding(2, 0, scale=12.0), batch, weight=rand(50, 70), rows=batch.tokens)


@pytest.mark.parametrize(("heads", "head_dim"), [(16, 512), (7, 320), (16, 256)])
def test_decoding_many_wide_heads_in_parts(kernel_device, rand, heads, head_dim):
    batch, blocks = make_batch("usual-few", adapter_table(kernel_device), padded=True)
    caches = {role: rand(blocks, 1, BLOCK_SIZE, head_dim) for role in ("keys", "values")}
    check(PagedAttention(), batch, q=rand(len(batch.tokens), heads * head_dim), **caches)
    assert not batch.counters.any()
