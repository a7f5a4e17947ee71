"""Ragged batches with mixed adapters, and the comparison of a plugin's kernels with its reference."""

import dataclasses

import torch

from tp_plugins.adapter_table import RANK_ALIGNMENT, AdapterTable, ModuleWeights
from tp_plugins.batch import BLOCK_SIZE, Sequences
from tp_plugins.cache import CacheGroup, KVCacheSpec
from tp_plugins.metadata import Limits, MetadataBuilder

# The rank of each slot's adapter, and whether it has DoRA's gain. The third skips a layer's first module.
SLOTS = {1: (4, False), 2: (72, True), 3: (16, True), 4: (24, False), 5: (56, True)}
# Each sequence's (tokens, first position, slot).
SHAPES = {
    "one": [(1, 300, 2)],
    "decode": [(1, 0, 0), (1, 63, 1), (1, 64, 1), (1, 700, 2), (1, 129, 4)],
    "mixed": [(3, 0, 0), (1, 200, 0), (19, 60, 1), (1, 5, 2), (45, 130, 3)],
    "prefill": [(140, 70, 0), (1, 90, 1), (257, 0, 2), (133, 3, 4)],
}
# Without slot 2, a batch takes the kernels for its highest rank.
USUAL_SHAPES = {
    "usual-few": [(1, 9, 0), (1, 70, 1), (1, 5, 3)],
    "usual-mixed": [(3, 0, 0), (9, 60, 1), (1, 5, 3), (11, 130, 3)],
    "usual-prefill": [(140, 70, 0), (258, 0, 1), (133, 3, 3)],
    "rank-32": [(1, 9, 0), (1, 70, 3), (1, 5, 4)],
    "rank-64": [(2, 9, 1), (9, 5, 5)],
}


def model_dtype(device):
    """The interpreter computes bfloat16 wrongly."""
    return torch.bfloat16 if device.type == "cuda" else torch.float16


def randn(*shape, device, dtype=None, scale=1.0):
    return (scale * torch.randn(shape)).to(device, dtype or model_dtype(device))


def adapter_table(device, depth=8, widths=(8,), dtype=None):
    table = AdapterTable(len(SLOTS), len(widths) + 2, 72, device)
    for adapter_slot, (rank, dora) in SLOTS.items():
        padded = -(-rank // RANK_ALIGNMENT) * RANK_ALIGNMENT
        used = (torch.arange(padded) < rank).to(device)
        weights = {
            module: ModuleWeights(
                a=randn(padded, depth, device=device, dtype=dtype, scale=depth**-0.5) * used[:, None],
                b=randn(width, padded, device=device, dtype=dtype, scale=rank**-0.5) * used,
                scale=0.5 * adapter_slot,
                gain=1 + randn(width, device=device, dtype=torch.float32, scale=0.3) if dora else None,
                shift=randn(width, device=device, dtype=torch.float32) if adapter_slot == 2 else None,
            )
            for module, width in enumerate(widths)
            if (adapter_slot, module) != (3, 0)
        }
        table.assign(adapter_slot, weights)
    return table


def limits(tokens, sequences, blocks_each, kv_heads, queries_per_kv_head=16):
    """With one group of full attention."""
    spec = KVCacheSpec(kv_heads, 1, "float32", queries_per_kv_head)
    return Limits(tokens, sequences, blocks_each, cache_groups=(CacheGroup(spec),))


def make_batch(shape, table, kv_heads=1, padded=False):
    """The batch, whose blocks are scattered, and the number of blocks that it needs."""
    counts, starts, adapter_slots = map(list, zip(*(SHAPES | USUAL_SHAPES)[shape], strict=True))
    sizes = [-(-(start + count) // BLOCK_SIZE) for count, start in zip(counts, starts, strict=True)]
    blocks = [part.tolist() for part in torch.randperm(sum(sizes)).split(sizes)]
    sequences = Sequences(torch.randint(50, (sum(counts),)).tolist(), counts, starts, adapter_slots, blocks)
    metadata_builder = MetadataBuilder(limits(1024, 16, 16, kv_heads), table)
    capacity = metadata_builder.capacity(sum(counts) + 3, prefill=max(counts) > 1) if padded else None
    return metadata_builder.build(sequences, capacity), sum(sizes)


def assert_close(actual, expected, dtype):
    """Within a few roundings of the result's type, relative to the size of the values as a whole."""
    tolerance = 4 * max(torch.finfo(dtype).eps, 1e-5)
    scale = expected.float().square().mean().sqrt().item()
    torch.testing.assert_close(actual.float(), expected.float(), rtol=tolerance, atol=tolerance * scale)


def widened(batch):
    """The batch with its adapters in float32, for a reference that adds no rounding of its own."""
    narrow = batch.adapters
    table = AdapterTable(len(narrow.ranks) - 1, narrow.modules, narrow.max_rank, narrow.entries.device)
    for adapter_slot in range(1, len(narrow.ranks)):
        table.assign(adapter_slot, {m: _widen(narrow.get(adapter_slot, m)) for m in range(narrow.modules)})
    return dataclasses.replace(batch, adapters=table)


def _widen(weights):
    tensors = {name: value.float() for name, value in vars(weights).items() if torch.is_tensor(value)}
    return dataclasses.replace(weights, **tensors)


def check(plugin, batch, written=(), **inputs):
    """Compare the kernels with the reference in float32: the outputs, and the inputs that the plugin writes to."""
    wide = {role: x.to(torch.float32, copy=True) if x.is_floating_point() else x for role, x in inputs.items()}
    expected, actual = plugin.reference(widened(batch), wide), plugin.run(batch, inputs)
    used = len(batch.sequences.tokens)
    for ours, theirs in zip(actual, expected, strict=True):
        summed = ours.float().sum(1) if ours.dim() > theirs.dim() else ours
        assert_close(summed[:used], theirs[:used], ours.dtype if ours.is_floating_point() else torch.float32)
    for role in written:
        assert_close(inputs[role], wide[role], inputs[role].dtype)
