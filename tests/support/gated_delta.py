"""Batches and inputs for `GatedDeltaNet`."""

import dataclasses
import functools

import torch

from tests.support.kernels import adapter_table, randn
from tp_plugins.adapter_table import ModuleWeights
from tp_plugins.batch import Sequences
from tp_plugins.cache import CacheGroup, StateSpec
from tp_plugins.gated_delta import GatedDeltaNet
from tp_plugins.metadata import Limits, MetadataBuilder
from tp_plugins.tensors import dtype_of, name_of


def make_batch(device, op, rows, padded=False, dtype=None):
    table = adapter_table(device)
    table.assign(1, {op.norm_module: ModuleWeights(weight=randn(op.value_dim, device=device, dtype=dtype))})
    counts, starts, adapter_slots, blocks = map(list, zip(*rows, strict=True))
    builder = MetadataBuilder(Limits(1024, 32, 16, cache_groups=(CacheGroup(StateSpec(())),)), table)
    capacity = builder.capacity(sum(counts) + 3, prefill=max(counts) > 1) if padded else None
    return builder.build(Sequences([0] * sum(counts), counts, starts, adapter_slots, blocks), capacity)


def make_inputs(device, op, tokens, taps=4, dtype=None, blocks=12):
    """Blocks 10 and 11 hold NaN."""
    rand = functools.partial(randn, device=device, dtype=dtype)
    inputs = {
        "y": rand(tokens, sum(op.widths)),
        "conv_weight": rand(op.channels, 1, taps, scale=0.5),
        "A_log": torch.linspace(-6, 2, op.value_heads, device=device),
        "dt_bias": torch.linspace(-5, 1, op.value_heads, device=device),
        "norm_weight": rand(op.value_dim),
    }
    for tensor in op.state_spec(taps, name_of(inputs["y"].dtype)).tensors:
        inputs[tensor.role] = rand(blocks, 2, *tensor.shape, dtype=dtype_of(tensor.dtype), scale=0.3)[:, 1]
        inputs[tensor.role][10:12] = float("nan")
    return inputs


def compile_gated_delta(launcher):
    """With Qwen3.5's head sizes."""
    cpu, op = torch.device("cpu"), GatedDeltaNet(1, 2, 128, 128, norm_module=1)
    batch = make_batch(cpu, op, [(1, 0, 0, [0]), (2, 0, 0, [1])])
    op.run(dataclasses.replace(batch, launcher=launcher), make_inputs(cpu, op, 3, dtype=torch.bfloat16))
