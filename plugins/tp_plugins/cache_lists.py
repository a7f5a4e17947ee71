"""The work lists of a cache group: those that its layers share, and those for each block of its entries."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tp_plugins import decode_items, state_items
from tp_plugins.batch import BLOCK_SIZE, MAX_CAUSAL_TILES, MIN_CAUSAL_TILES, PREFIX_TILE, QUERY_BLOCK, PrefixTile
from tp_plugins.cache import KVCacheSpec

_MIN_TILE_ITEMS = 3 * PREFIX_TILE // (4 * QUERY_BLOCK)  # a dense call costs the same however few of its rows count
Lists = dict[str, NDArray[np.int32]]
Shapes = dict[str, tuple[int, ...]]


class Rows(NamedTuple):
    """Where a batch's sequences lie."""

    firsts: NDArray  # each sequence's first row
    counts: NDArray  # its number of rows
    starts: NDArray  # its first position
    positions: NDArray  # of each row


class AttentionLists:
    """A sliding layer's items count positions from its table's first block, since masks depend only on distances."""

    def __init__(self, spec: KVCacheSpec, width: int, multiprocessors: int) -> None:
        self._window, self._width, self._kv_heads = spec.window, width, spec.kv_heads
        self._wave = max(1, 4 * multiprocessors // spec.kv_heads)  # 4 thread blocks fit an SM
        self._members = decode_items.max_members(spec.queries_per_kv_head)
        self._slot_mappings = [f"slot_mapping {part}" for part in range(width)]

    def shapes(self, tokens: int, sequences: int, prefills: int) -> Shapes:
        decodes = decode_items.max_items(sequences, self._wave, self._members)
        shapes: Shapes = dict.fromkeys(self._slot_mappings, (tokens,))
        return shapes | {"decodes": (decodes, decode_items.ITEM_FIELDS), "prefills": (prefills, 4)}

    def num_counters(self, sequences: int) -> int:
        return decode_items.MAX_MEMBERS * decode_items.max_items(sequences, self._wave, self._members) * self._kv_heads

    def build(self, rows: Rows, tables: Sequence[list[int]], offsets: NDArray, blocks: NDArray) -> Lists:
        """`tables` are the group's, which lie at `offsets` in `blocks`."""
        firsts, counts, starts, positions = rows
        if self._window:
            freed = np.maximum(starts + 1 - self._window, 0) // BLOCK_SIZE * BLOCK_SIZE
            starts, positions = starts - freed, positions - freed.repeat(counts)
        entries, within = np.divmod(positions, BLOCK_SIZE)
        if self._width > 1:
            entries, tables = entries * self._width, [table[:: self._width] for table in tables]
        entries += offsets.repeat(counts)
        lists = {name: blocks[part:][entries] * BLOCK_SIZE + within for part, name in enumerate(self._slot_mappings)}
        prefills = []
        if len(positions) > len(counts):
            one = counts == 1
            prefills = [
                (first + done, min(QUERY_BLOCK, count - done), start + done, offset)
                for first, count, start, offset in np.array([firsts, counts, starts, offsets]).T[~one].tolist()
                for done in range(0, count, QUERY_BLOCK)
            ]
            prefills.sort(key=lambda item: -item[2])  # the longest first, so that the last wave is short
            firsts, starts, offsets = firsts[one], starts[one], offsets[one]
            tables = [tables[index] for index in one.nonzero()[0]]
        lists["decodes"] = decode_items.decode_items(firsts, starts + 1, offsets, tables, self._wave, self._members)
        return lists | {"prefills": np.array(prefills, np.int32)}

    def tile_prefixes(self, lists: Lists, tokens: int) -> tuple[PrefixTile, ...]:
        """Reorders the prefill items, so that those of each tile are together at the end."""
        if self._window or tokens < PREFIX_TILE or not len(items := lists["prefills"]):
            return ()
        causal_keys = {}  # by sequence
        for offset in items[items[:, 2] == 0, 3].tolist():
            count = min(int(items[items[:, 3] == offset, 1].sum()), MAX_CAUSAL_TILES * PREFIX_TILE)
            causal_keys[offset] = count // PREFIX_TILE * PREFIX_TILE if count >= MIN_CAUSAL_TILES * PREFIX_TILE else 0
        groups: dict[tuple[bool, int, int], list[int]] = {}
        for index, (_, _, position, offset) in enumerate(items.tolist()):
            if position < causal_keys.get(offset, 0):
                groups.setdefault((True, offset, causal_keys[offset]), []).append(index)
            elif position >= PREFIX_TILE:
                groups.setdefault((False, offset, position // PREFIX_TILE * PREFIX_TILE), []).append(index)
        groups = {key: group for key, group in sorted(groups.items()) if len(group) >= _MIN_TILE_ITEMS}
        order = sorted(set(range(len(items))).difference(*groups.values()))
        tiles = []
        for (causal, offset, num_keys), group in groups.items():
            first_row = min(int(items[group, 0].min()), tokens - PREFIX_TILE)
            tiles.append(PrefixTile(first_row, num_keys, offset, slice(len(order), len(order) + len(group)), causal))
            order += group
        lists["prefills"] = items[order]
        return tuple(sorted(tiles, key=lambda tile: (tile.block_table_offset, tile.num_keys)))

    def fields(self, views: Mapping[str, Tensor], part: int) -> dict[str, Any]:
        """Of `ForwardBatch`, for the layers in one block of each entry."""
        slot_mapping = views[self._slot_mappings[part]]
        return {"slot_mapping": slot_mapping, "decodes": views["decodes"], "prefills": views["prefills"]}


class StateLists:
    """The same calls for recurrent layers, whose table is the entry to read and, if it differs, the one to write."""

    def __init__(self, width: int) -> None:
        self._states = [f"states {part}" for part in range(width)]

    def shapes(self, tokens: int, sequences: int, prefills: int) -> Shapes:
        return dict.fromkeys(self._states, (sequences, 2)) | state_items.max_items(tokens, sequences, prefills > 0)

    def num_counters(self, sequences: int) -> int:
        return 0

    def build(self, rows: Rows, tables: Sequence[list[int]], offsets: NDArray, blocks: NDArray) -> Lists:
        width = len(self._states)
        targets = offsets + np.fromiter(map(len, tables), np.int32) - width
        states = blocks[np.array([offsets, targets]).T + np.arange(width)[:, None, None]]
        states[:, rows.starts == 0, 0] = -1
        return dict(zip(self._states, states, strict=True)) | state_items.state_items(rows.firsts, rows.counts)

    def tile_prefixes(self, lists: Lists, tokens: int) -> tuple[PrefixTile, ...]:
        return ()

    def fields(self, views: Mapping[str, Tensor], part: int) -> dict[str, Any]:
        shared = {name: view for name, view in views.items() if name not in self._states}
        return {"states": views[self._states[part]], "state_lists": shared}
