"""Turns a batch's sequences into the work lists that kernels read, and moves them to the device in one copy."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from operator import itemgetter

import numpy as np
import torch
from numpy.typing import NDArray

from tp_plugins.adapter_table import GENERAL_BLOCK, AdapterTable
from tp_plugins.batch import BLOCK_SIZE, FLAGS, PREFIX_TILE, QUERY_BLOCK, ForwardBatch, PrefixTile, Sequences
from tp_plugins.decode_items import ITEM_FIELDS, MAX_MEMBERS, decode_items, max_items, max_members
from tp_plugins.launcher import Launcher

_MIN_TILE_ITEMS = 3 * PREFIX_TILE // (4 * QUERY_BLOCK)  # a dense call costs the same however few of its rows count
_PER_TOKEN = ("tokens", "positions", "adapter_slots", "slot_mapping")
_Lists = dict[str, NDArray[np.int32]]


def tile_size(tokens: int) -> int:
    """Decode steps have a few tokens for each adapter, and prefill steps have hundreds."""
    return 8 if tokens <= 512 else 32


@dataclass(frozen=True)
class Capacity:
    """The length of each list. Batches of one capacity have the same addresses and grids, so they share a graph."""

    tokens: int
    tiles: int
    shrinks: int
    decodes: int
    prefills: int

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: (self.tokens,) for name in _PER_TOKEN} | {
            "tiles": (self.tiles, 4),
            "shrinks": (self.shrinks, 4),
            "decodes": (self.decodes, ITEM_FIELDS),
            "prefills": (self.prefills, 4),
        }


@dataclass(frozen=True)
class Limits:
    """The largest batch that a planner must hold."""

    tokens: int
    sequences: int
    blocks_each: int = 0
    kv_heads: int = 1
    queries_per_kv_head: int = 16


class MetadataBuilder:
    """Owns the device memory of batches. Building a batch overwrites the one before, in stream order."""

    def __init__(self, limits: Limits, adapters: AdapterTable) -> None:
        self.adapters = adapters
        self._device = adapters.entries.device
        self.launcher = Launcher.for_device(self._device)
        self._limits = limits
        self._decode_wave = max(1, 4 * self.launcher.multiprocessors // limits.kv_heads)  # 4 thread blocks fit an SM
        self._members = max_members(limits.queries_per_kv_head)
        largest = self.capacity(limits.tokens, prefill=True)
        tiles = limits.tokens // tile_size(1) + limits.sequences
        words = 4 * limits.tokens + 4 * tiles * (1 + adapters.max_rank // GENERAL_BLOCK) + 64
        words += ITEM_FIELDS * largest.decodes + 4 * largest.prefills + limits.sequences * limits.blocks_each
        self._buffer = self._zeros(words)
        self.prev_sampled_token_ids = self._zeros(limits.sequences)
        counters = self._zeros(MAX_MEMBERS * largest.decodes * limits.kv_heads)
        self._state = {
            "prev_sampled_token_ids": self.prev_sampled_token_ids,
            "counters": counters,
            "flags": self._zeros(*FLAGS),
        }
        self._views: dict[Capacity, dict[str, torch.Tensor]] = {}

    def capacity(self, tokens: int, prefill: bool) -> Capacity:
        """Room for any batch of at most `tokens` that is sorted by slot; without `prefill`, one token a sequence."""
        sequences = min(tokens, self._limits.sequences)
        runs = min(sequences, len(self.adapters.ranks))
        tiles = runs + (tokens - runs) // tile_size(tokens)
        shrinks = 1 + tiles * self.adapters.max_rank // GENERAL_BLOCK
        decodes = max_items(sequences, self._decode_wave, self._members)
        prefills = min(tokens // 2, sequences + tokens // QUERY_BLOCK) if prefill else 0
        return Capacity(tokens, tiles, shrinks, decodes, prefills)

    def build(self, sequences: Sequences, capacity: Capacity | None = None) -> ForwardBatch:
        """Lay the batch out in `capacity`, or in exactly the room that it needs."""
        tile = tile_size(capacity.tokens if capacity else len(sequences.tokens))
        lists = self._lists(sequences, tile)
        prefix_tiles: tuple[PrefixTile, ...] = ()
        if capacity is None:
            lists["prefills"], prefix_tiles = _tile_prefixes(lists["prefills"], len(sequences.tokens))
            views = self._lay_out(Capacity(*(len(lists[name]) for name in Capacity.__annotations__)))
        else:
            views = self._views.get(capacity) or self._views.setdefault(capacity, self._lay_out(capacity))
        words = int(views["block_table"].storage_offset()) + len(lists["block_table"])
        host = torch.empty(words, dtype=torch.int32, pin_memory=self._buffer.is_cuda)
        packed = host.numpy()
        packed.fill(0)
        for name, values in lists.items():
            if values.size > views[name].numel():
                raise ValueError(f"the batch has {len(values)} {name}, more than its capacity")
            offset = int(views[name].storage_offset())
            packed[offset : offset + values.size] = values.ravel()
        self._buffer[:words].copy_(host, non_blocking=True)
        rank_limit = max(self.adapters.rank_limits[adapter_slot] for adapter_slot in {0, *sequences.adapter_slots})
        max_context = self._limits.blocks_each * BLOCK_SIZE
        return ForwardBatch(
            sequences, self.adapters, self.launcher, tile, rank_limit, max_context, prefix_tiles, **views, **self._state
        )

    def _zeros(self, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.int32, device=self._device)

    def _lay_out(self, capacity: Capacity) -> dict[str, torch.Tensor]:
        views, offset = {}, 0
        for name, shape in capacity.shapes().items():
            size = shape[0] * (shape[1] if len(shape) > 1 else 1)
            views[name] = self._buffer[offset : offset + size].view(shape)
            offset += -(-size // 4) * 4  # Triton compiles another kernel for an address off a 16-byte boundary
        return views | {"block_table": self._buffer[offset:]}

    def _lists(self, sequences: Sequences, tile: int) -> _Lists:
        counts, starts = np.array(sequences.query_lens, np.int32), np.array(sequences.num_computed_tokens, np.int32)
        firsts = counts.cumsum() - counts
        positions = np.arange(len(sequences.tokens)) + (starts - firsts).repeat(counts)
        adapter_slots = np.array(sequences.adapter_slots, np.int32).repeat(counts)
        blocks = np.fromiter(itertools.chain.from_iterable(sequences.block_tables), np.int32)
        lists = {"tokens": np.array(sequences.tokens, np.int32), "positions": positions, "adapter_slots": adapter_slots}
        lists |= {"block_table": blocks} | self._adapter_lists(sequences, tile)
        if not len(blocks):
            return lists | dict.fromkeys(("slot_mapping", "decodes", "prefills"), blocks)
        sizes = np.fromiter(map(len, sequences.block_tables), np.int32)
        offsets = sizes.cumsum() - sizes
        lists["slot_mapping"] = (
            blocks[offsets.repeat(counts) + positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
        )
        one = counts == 1
        tables = list(itertools.compress(sequences.block_tables, one))
        lists["decodes"] = decode_items(
            firsts[one], starts[one] + 1, offsets[one], tables, self._decode_wave, self._members
        )
        prefills = [
            (first + done, min(QUERY_BLOCK, count - done), start + done, offset)
            for first, count, start, offset in np.array([firsts, counts, starts, offsets]).T[~one].tolist()
            for done in range(0, count, QUERY_BLOCK)
        ]
        prefills.sort(key=lambda item: -item[2])  # the longest first, so that the last wave is short
        return lists | {"prefills": np.array(prefills, np.int32)}

    def _adapter_lists(self, sequences: Sequences, tile: int) -> _Lists:
        tiles, shrinks, end = [], [], 0
        runs = itertools.groupby(zip(sequences.adapter_slots, sequences.query_lens, strict=True), itemgetter(0))
        for adapter_slot, run in runs:
            first, end = end, end + sum(map(itemgetter(1), run))
            for row in range(first, end, tile):
                rows = min(tile, end - row)
                tiles.append((row, rows, adapter_slot, 0))
                shrinks += [
                    (row, rows, adapter_slot, rank)
                    for rank in range(0, self.adapters.ranks[adapter_slot], GENERAL_BLOCK)
                ]
        return {"tiles": np.array(tiles, np.int32), "shrinks": np.array([(len(shrinks), 0, 0, 0), *shrinks], np.int32)}


def _tile_prefixes(items: NDArray[np.int32], tokens: int) -> tuple[NDArray[np.int32], tuple[PrefixTile, ...]]:
    """The prefill items with those of each tile together at the end, and the tiles."""
    if tokens < PREFIX_TILE or not len(items):
        return items, ()
    groups: dict[tuple[int, int], list[int]] = {}
    for index, (_, _, position, offset) in enumerate(items.tolist()):
        if position >= PREFIX_TILE:
            groups.setdefault((offset, position // PREFIX_TILE * PREFIX_TILE), []).append(index)
    groups = {key: group for key, group in sorted(groups.items()) if len(group) >= _MIN_TILE_ITEMS}
    order = sorted(set(range(len(items))).difference(*groups.values()))
    tiles = []
    for (offset, num_keys), group in groups.items():
        first_row = min(int(items[group, 0].min()), tokens - PREFIX_TILE)
        tiles.append(PrefixTile(first_row, num_keys, offset, slice(len(order), len(order) + len(group))))
        order += group
    return items[order], tuple(tiles)
