"""Attention sinks, in each kernel that finishes a softmax."""

import types

import pytest
import torch
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

from tests.support.kernels import adapter_table, check, limits, make_batch, randn
from tp_plugins import cache_lists
from tp_plugins.attention import PagedAttention, prefix
from tp_plugins.batch import BLOCK_SIZE, Sequences
from tp_plugins.metadata import MetadataBuilder

HEADS, KV_HEADS, HEAD_DIM = 6, 2, 16


def random_inputs(tokens, blocks, device, dtype=None):
    shapes = {"q": (tokens, HEADS * HEAD_DIM)} | dict.fromkeys(
        ("keys", "values"), (blocks, KV_HEADS, BLOCK_SIZE, HEAD_DIM)
    )
    inputs = {role: randn(*shape, device=device, dtype=dtype) for role, shape in shapes.items()}
    return inputs | {"sinks": torch.tensor([-30, 0, 2, 4, 6, 200]).to(inputs["q"])}


def one_prompt(tokens, device):
    blocks = -(-tokens // BLOCK_SIZE)
    builder = MetadataBuilder(limits(tokens, 1, blocks, KV_HEADS), adapter_table(device))
    return builder.build(Sequences([0] * tokens, [tokens], [0], [0], [list(range(blocks))])), blocks


def test_the_reference_is_that_of_transformers():
    cpu, tokens = torch.device("cpu"), 20
    inputs = random_inputs(tokens, 1, cpu, torch.float32)
    (ours,) = PagedAttention().reference(one_prompt(tokens, cpu)[0], inputs)
    module = types.SimpleNamespace(num_key_value_groups=HEADS // KV_HEADS, sinks=inputs["sinks"], training=False)
    q, k, v = inputs["q"].view(1, tokens, HEADS, -1).transpose(1, 2), inputs["keys"], inputs["values"]
    causal = torch.full((tokens, tokens), -torch.inf).triu(1)
    theirs, _ = eager_attention_forward(module, q, k[:, :, :tokens], v[:, :, :tokens], causal, HEAD_DIM**-0.5)
    torch.testing.assert_close(ours, theirs.view(tokens, -1))


@pytest.mark.parametrize(("shape", "window"), [("decode", 0), ("usual-mixed", 40)])
def test_whole_and_split_contexts(kernel_device, shape, window):
    batch, blocks = make_batch(shape, adapter_table(kernel_device), KV_HEADS)
    check(PagedAttention(window), batch, **random_inputs(len(batch.tokens), blocks, kernel_device))


def test_dense_attention_over_a_long_prompt(kernel_device, monkeypatch):
    for module, name, value in (
        (cache_lists, "PREFIX_TILE", 64), (cache_lists, "_MIN_TILE_ITEMS", 1), (prefix, "PREFIX_TILE", 64),
        (prefix, "uses_cudnn", lambda q, config: True), (prefix, "attend_dense", prefix.attend_dense_reference),
    ):  # fmt: skip
        monkeypatch.setattr(module, name, value)
    batch, blocks = one_prompt(150, kernel_device)
    assert [tile.causal for tile in batch.prefix_tiles] == [False, True]
    check(PagedAttention(), batch, **random_inputs(150, blocks, kernel_device))
