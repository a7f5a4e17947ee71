"""What layers keep between steps, and how that lies in one pool of equal blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence

import msgspec

from tp_plugins.batch import BLOCK_SIZE, Sequences, first_visible_block
from tp_plugins.tensors import dtype_of

_ALIGNMENT = 128  # bytes, of each tensor in a block
_MAX_PADDING = 9 / 8  # of a group's blocks, over what its layers need


class CacheTensor(msgspec.Struct, frozen=True):
    """One block's part of a plugin's input."""

    role: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def padded_bytes(self) -> int:
        return -(-math.prod(self.shape) * dtype_of(self.dtype).itemsize // _ALIGNMENT) * _ALIGNMENT


class KVCacheSpec(msgspec.Struct, frozen=True, tag=True):
    """An attention layer's keys and values on one rank. With a `window`, the blocks behind it are freed."""

    kv_heads: int
    head_dim: int
    dtype: str
    queries_per_kv_head: int = 1
    window: int = 0

    @property
    def tensors(self) -> tuple[CacheTensor, ...]:
        shape = self.kv_heads, BLOCK_SIZE, self.head_dim
        return CacheTensor("keys", shape, self.dtype), CacheTensor("values", shape, self.dtype)


class StateSpec(msgspec.Struct, frozen=True, tag=True):
    """A recurrent layer's state on one rank, which is as large for any number of tokens."""

    tensors: tuple[CacheTensor, ...]


CacheSpec = KVCacheSpec | StateSpec


class CacheGroup(msgspec.Struct, frozen=True):
    """Layers with one spec. They share a block table, whose entry holds BLOCK_SIZE tokens or one state of each.

    An entry is `width` blocks from anywhere in the pool, with the layers divided among them in order.
    """

    spec: CacheSpec
    layers: tuple[int, ...] = (0,)  # the numbers of their caches
    width: int = 1

    @property
    def layers_per_block(self) -> int:
        return -(-len(self.layers) // self.width)

    @property
    def layer_bytes(self) -> int:
        return sum(tensor.padded_bytes for tensor in self.spec.tensors)

    @property
    def window(self) -> int:
        return self.spec.window if isinstance(self.spec, KVCacheSpec) else 0

    def max_blocks(self, length: int, step_tokens: int) -> int:
        """The most that a sequence of up to `length` tokens holds at a time."""
        if isinstance(self.spec, StateSpec):
            return 2 * self.width  # a step may read one state and write another
        entries = -(-length // BLOCK_SIZE)
        return self.width * (min(entries, (self.window + step_tokens) // BLOCK_SIZE + 2) if self.window else entries)


def block_bytes(groups: Sequence[CacheGroup]) -> int:
    return max(group.layers_per_block * group.layer_bytes for group in groups)


def blocks_per_entry(groups: Sequence[CacheGroup]) -> int:
    """The blocks that hold BLOCK_SIZE tokens of every attention layer."""
    return sum(group.width for group in groups if isinstance(group.spec, KVCacheSpec))


def group_caches(specs: Sequence[Sequence[CacheSpec]], max_model_len: int) -> list[tuple[CacheGroup, ...]]:
    """Each rank's groups, from each rank's specs. Only the specs differ by rank, so one block table serves all."""
    layers: dict[tuple[CacheSpec, ...], list[int]] = {}
    for layer, on_ranks in enumerate(zip(*specs, strict=True)):
        layers.setdefault(tuple(_within(spec, max_model_len) for spec in on_ranks), []).append(layer)
    sizes = [max(CacheGroup(spec).layer_bytes for spec in on_ranks) for on_ranks in layers]
    widths = _widths([len(members) for members in layers.values()], sizes)
    return [
        tuple(CacheGroup(kind[rank], tuple(layers[kind]), width) for kind, width in zip(layers, widths, strict=True))
        for rank in range(len(specs))
    ]


def _within(spec: CacheSpec, max_model_len: int) -> CacheSpec:
    """A window that no sequence outgrows frees nothing."""
    unreached = isinstance(spec, KVCacheSpec) and spec.window >= max_model_len
    return msgspec.structs.replace(spec, window=0) if unreached else spec


def _widths(counts: Sequence[int], sizes: Sequence[int]) -> list[int]:
    """For groups of `counts` layers of `sizes` bytes: the largest block with little padding, for short tables."""
    groups = list(zip(counts, sizes, strict=True))

    def widths(block: int) -> list[int]:
        return [-(-count // (block // size)) for count, size in groups]

    def padding(block: int) -> float:
        return max(width * block / (count * size) for width, (count, size) in zip(widths(block), groups, strict=True))

    blocks = {layers * size for count, size in groups for layers in range(1, count + 1) if layers * size >= max(sizes)}
    return widths(min(blocks, key=lambda block: (max(padding(block), _MAX_PADDING), -block)))


def blocks_per_sequence(groups: Sequence[CacheGroup], blocks_each: int) -> int:
    """That `make_block_tables` sets aside."""
    return sum(group.width * (1 if isinstance(group.spec, StateSpec) else blocks_each) for group in groups)


def make_block_tables(
    groups: Sequence[CacheGroup], starts: Sequence[int], query_lens: Sequence[int], blocks_each: int
) -> list[list[int]]:
    """`Sequences.block_tables` where no scheduler runs. The i-th sequence has the same blocks in every call."""
    tables, stride = [], blocks_per_sequence(groups, blocks_each)
    for number, group in enumerate(groups):
        for index, (start, count) in enumerate(zip(starts, query_lens, strict=True)):
            base = index * stride + blocks_per_sequence(groups[:number], blocks_each)
            first = first_visible_block(start, group.window)
            stop = 1 if isinstance(group.spec, StateSpec) else -(-(start + count) // BLOCK_SIZE)
            tables.append(list(range(base + first * group.width, base + stop * group.width)))
    return tables


def block_tables_at(
    groups: Sequence[CacheGroup], sequences: Sequences, owners: Sequence[int], positions: Sequence[int]
) -> list[list[int]]:
    """`Sequences.block_tables` for new sequences, each on the blocks of one of `sequences` from a later position."""
    starts, tables = sequences.num_computed_tokens, []
    for number, group in enumerate(groups):
        for owner, position in zip(owners, positions, strict=True):
            behind = first_visible_block(position, group.window) - first_visible_block(starts[owner], group.window)
            tables.append(sequences.block_tables[number * len(starts) + owner][behind * group.width :])
    return tables
