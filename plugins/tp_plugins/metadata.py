"""Turns a batch's sequences into the work lists that kernels read, and moves them to the device in one copy."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tp_plugins import adapter_lists
from tp_plugins.adapter_table import GENERAL_BLOCK, AdapterTable
from tp_plugins.batch import BLOCK_SIZE, FLAGS, QUERY_BLOCK, CachePlace, ForwardBatch, PrefixTile, Sequences
from tp_plugins.cache import CacheGroup, KVCacheSpec
from tp_plugins.cache_lists import AttentionLists, Lists, Rows, Shapes, StateLists
from tp_plugins.launcher import Launcher

_ONE_GROUP = (CacheGroup(KVCacheSpec(kv_heads=1, head_dim=1, dtype="float32", queries_per_kv_head=16)),)


def tile_size(tokens: int) -> int:
    """Decode steps have a few tokens for each adapter, and prefill steps have hundreds."""
    return 8 if tokens <= 512 else 32


def shrink_tile_size(tokens: int) -> int:
    """Past 128 tokens no GEMM hides the shrink, whose tiles each read all of A."""
    return max(tile_size(tokens), 16 if tokens > 128 else 0)


@dataclass(frozen=True)
class Capacity:
    """The length of each list. Batches of one capacity have the same addresses and grids, so they share a graph."""

    tokens: int
    tiles: int
    shrinks: int
    prefills: int


@dataclass(frozen=True)
class Limits:
    """The largest batch that a `MetadataBuilder` must hold, and the rank's cache groups."""

    tokens: int
    sequences: int
    blocks_each: int = 0  # the longest sequence's tokens, over BLOCK_SIZE
    cache_groups: tuple[CacheGroup, ...] = ()

    @property
    def groups(self) -> tuple[CacheGroup, ...]:
        """With no `cache_groups`, every layer reads one table."""
        return self.cache_groups or _ONE_GROUP

    def max_blocks(self, length: int) -> int:
        """The most that a sequence of up to `length` tokens holds at a time."""
        return sum(group.max_blocks(length, self.tokens) for group in self.groups)


class _Layout(NamedTuple):
    """Of the buffer: the lists that all layers read, then each cache group's, then the block tables."""

    extents: list[dict[str, range]]  # each list's words
    tables_start: int
    fields: dict[str, Any]  # of `ForwardBatch`


class MetadataBuilder:
    """Owns the device memory of batches. Building a batch overwrites the one before, in stream order."""

    _attention_lists = AttentionLists
    _tile_size = staticmethod(tile_size)
    _shrink_tile_size = staticmethod(shrink_tile_size)

    def __init__(self, limits: Limits, adapters: AdapterTable) -> None:
        self.adapters, self.limits = adapters, limits
        self._device = adapters.entries.device
        self.launcher = Launcher.for_device(self._device)
        self._cache_lists = [
            self._attention_lists(group.spec, group.width, self.launcher.multiprocessors)
            if isinstance(group.spec, KVCacheSpec)
            else StateLists(group.width)
            for group in limits.groups
        ]
        tiles = limits.tokens // tile_size(1) + limits.sequences
        shrinks = 1 + tiles * adapters.max_rank // GENERAL_BLOCK
        largest = self._shapes(Capacity(limits.tokens, tiles, shrinks, self.capacity(limits.tokens, True).prefills))
        words = sum(math.prod(shape) + 3 for shapes in largest for shape in shapes.values())
        self._buffer = self._zeros(words + limits.sequences * limits.max_blocks(limits.blocks_each * BLOCK_SIZE))
        self.prev_sampled_token_ids = self._zeros(2 * limits.sequences)  # the second half is for draft tokens
        self._state = {
            "prev_sampled_token_ids": self.prev_sampled_token_ids,
            "counters": self._zeros(max(lists.num_counters(limits.sequences) for lists in self._cache_lists)),
            "flags": self._zeros(*FLAGS),
        }
        self._layouts: dict[Capacity, _Layout] = {}

    def capacity(self, tokens: int, prefill: bool) -> Capacity:
        """Room for any batch of at most `tokens` that is sorted by slot; without `prefill`, one token a sequence."""
        sequences = min(tokens, self.limits.sequences)
        runs = min(sequences, len(self.adapters.ranks))
        tiles = runs + (tokens - runs) // self._tile_size(tokens)
        shrinks = 1 + tiles * self.adapters.max_rank // GENERAL_BLOCK
        prefills = min(tokens // 2, sequences + tokens // QUERY_BLOCK) if prefill else 0
        return Capacity(tokens, tiles, shrinks, prefills)

    def build(self, sequences: Sequences, capacity: Capacity | None = None) -> ForwardBatch:
        """Lay the batch out in `capacity`, or in exactly the room that it needs."""
        rows = capacity.tokens if capacity else len(sequences.tokens)
        tiles = self._tile_size(rows), self._shrink_tile_size(rows)
        blocks = np.fromiter(itertools.chain.from_iterable(sequences.block_tables), np.int32)
        lists = self._lists(sequences, blocks, tiles)
        if capacity is None:
            layout = self._lay_out_exactly(lists, len(sequences.tokens))
        elif capacity in self._layouts:
            layout = self._layouts[capacity]
        else:
            layout = self._layouts[capacity] = self._lay_out(self._shapes(capacity), [()] * len(self._cache_lists))
        words = layout.tables_start + len(blocks)
        host = torch.empty(words, dtype=torch.int32, pin_memory=self._buffer.is_cuda)
        packed = host.numpy()
        packed.fill(0)
        packed[layout.tables_start :] = blocks
        for section, extents in zip(lists, layout.extents, strict=True):
            for name, values in section.items():
                if values.size > len(extent := extents[name]):
                    raise ValueError(f"the batch has {len(values)} {name}, more than its capacity")
                packed[extent.start : extent.start + values.size] = values.ravel()
        self._buffer[:words].copy_(host, non_blocking=True)
        rank_limit = max(self.adapters.rank_limits[adapter_slot] for adapter_slot in {0, *sequences.adapter_slots})
        max_context = self.limits.blocks_each * BLOCK_SIZE
        return ForwardBatch(sequences, self.adapters, self.launcher, *tiles, rank_limit, max_context, **layout.fields)

    def _zeros(self, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.int32, device=self._device)

    def _shapes(self, capacity: Capacity) -> list[Shapes]:
        common: Shapes = dict.fromkeys(("tokens", "positions", "adapter_slots"), (capacity.tokens,))
        common |= {"tiles": (capacity.tiles, 4), "shrinks": (capacity.shrinks, 4)}
        common |= adapter_lists.owner_shapes(capacity.tokens, capacity.tiles, self._tile_size(capacity.tokens))
        sequences = min(capacity.tokens, self.limits.sequences)
        return [common, *(lists.shapes(capacity.tokens, sequences, capacity.prefills) for lists in self._cache_lists)]

    def _lay_out_exactly(self, lists: Sequence[Lists], tokens: int) -> _Layout:
        groups = list(zip(self._cache_lists, lists[1:], strict=True))
        prefix_tiles = [kind.tile_prefixes(section, tokens) if section else () for kind, section in groups]
        shapes = [{name: values.shape for name, values in section.items()} for section in lists]
        for index, (kind, section) in enumerate(groups, 1):
            if not section:
                shapes[index] = kind.shapes(0, 0, 0)
        return self._lay_out(shapes, prefix_tiles)

    def _lay_out(self, sections: Sequence[Shapes], prefix_tiles: Sequence[tuple[PrefixTile, ...]]) -> _Layout:
        extents, views, end = list[dict[str, range]](), list[dict[str, torch.Tensor]](), 0
        for shapes in sections:
            extents.append({})
            views.append({})
            for name, shape in shapes.items():
                extent = extents[-1][name] = range(end, end + math.prod(shape))
                views[-1][name] = self._buffer[extent.start : extent.stop].view(shape)
                end += -(-len(extent) // 4) * 4  # Triton compiles another kernel for an address off a 16-byte boundary
        absent = dict.fromkeys(("slot_mapping", "decodes", "prefills", "states"), self._buffer[:0])
        by_cache: dict[int, dict[str, Any]] = {}
        for number, (group, kind) in enumerate(zip(self.limits.groups, self._cache_lists, strict=True)):
            for part in range(group.width):
                fields: dict[str, Any] = absent | {"state_lists": {}} | kind.fields(views[1 + number], part)
                fields |= {"place": CachePlace(number, part, group.width, group.window)}
                fields |= {"block_table": self._buffer[end + part :], "prefix_tiles": prefix_tiles[number]}
                by_cache |= dict.fromkeys(
                    group.layers[part * group.layers_per_block :][: group.layers_per_block], fields
                )
        alike = len(self._cache_lists) == 1 and self.limits.groups[0].width == 1
        return _Layout(extents, end, views[0] | by_cache[0] | self._state | {"by_cache": {} if alike else by_cache})

    def _lists(self, sequences: Sequences, blocks: NDArray, tiles: tuple[int, int]) -> list[Lists]:
        counts, starts = np.array(sequences.query_lens, np.int32), np.array(sequences.num_computed_tokens, np.int32)
        firsts = counts.cumsum() - counts
        positions = np.arange(len(sequences.tokens)) + (starts - firsts).repeat(counts)
        adapter_slots = np.array(sequences.adapter_slots, np.int32).repeat(counts)
        common = {
            "tokens": np.array(sequences.tokens, np.int32),
            "positions": positions,
            "adapter_slots": adapter_slots,
        }
        lists = [common | adapter_lists.build(sequences, self.adapters.ranks, *tiles)]
        if not len(blocks):
            return lists + [{} for _ in self._cache_lists]
        sizes = np.fromiter(map(len, sequences.block_tables), np.int32)
        rows, offsets = Rows(firsts, counts, starts, positions), sizes.cumsum() - sizes
        for number, kind in enumerate(self._cache_lists):
            own = slice(number * len(counts), (number + 1) * len(counts))
            lists.append(kind.build(rows, sequences.block_tables[own], offsets[own], blocks))
        return lists
