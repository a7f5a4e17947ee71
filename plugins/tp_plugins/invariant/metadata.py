"""The work lists of batch-invariant kernels."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tp_plugins.adapter_table import AdapterTable
from tp_plugins.batch import BLOCK_SIZE, PrefixTile
from tp_plugins.cache import KVCacheSpec
from tp_plugins.cache_lists import AttentionLists, Lists, Rows, Shapes
from tp_plugins.metadata import Limits, MetadataBuilder, tile_size

SEGMENT = 512  # keys with a softmax of their own
MAX_PARTIALS = 2048  # segments in a step that go through memory; a context that finds no room stays in one item
# An item is COUNT tokens of one sequence from ROW on, and their segments from BEGIN to END. If other items have the
# rest of the sequence's NUM_PARTIALS segments, it stores its own from PARTIAL on. TABLE is where position 0 would be.
ROW, COUNT, POSITION, TABLE, BEGIN, END, PARTIAL, FIRST_PARTIAL, NUM_PARTIALS, ITEM_FIELDS = range(10)


def tokens_per_item(queries_per_kv_head: int) -> int:
    """As many as fill the 16 rows that a tensor core takes in any case."""
    return max(1, 16 >> (queries_per_kv_head - 1).bit_length())


class SegmentLists(AttentionLists):
    """Prefill and decode share one list, `decodes`. Its positions are absolute, since they decide the segments."""

    def __init__(self, spec: KVCacheSpec, width: int, multiprocessors: int) -> None:
        super().__init__(spec, width, multiprocessors)
        self._item_tokens = tokens_per_item(spec.queries_per_kv_head)

    def shapes(self, tokens: int, sequences: int, prefills: int) -> Shapes:
        items = sequences + self._wave + (tokens // self._item_tokens if prefills else 0)
        shapes: Shapes = dict.fromkeys(self._slot_mappings, (tokens,))
        return shapes | {"decodes": (items, ITEM_FIELDS), "prefills": (0, 4)}

    def num_counters(self, sequences: int) -> int:
        return MAX_PARTIALS * self._kv_heads

    def build(self, rows: Rows, tables: Sequence[list[int]], offsets: NDArray, blocks: NDArray) -> Lists:
        firsts, counts, starts, positions = rows
        origins = offsets - self._first_visible(starts) // BLOCK_SIZE * self._width
        entries = origins.repeat(counts) + positions // BLOCK_SIZE * self._width
        within = positions % BLOCK_SIZE
        lists = {name: blocks[entries + part] * BLOCK_SIZE + within for part, name in enumerate(self._slot_mappings)}

        owners, index = _expand(-(-counts // self._item_tokens))
        done = index * self._item_tokens
        items = np.zeros((len(owners), ITEM_FIELDS), np.int32)
        items[:, ROW], items[:, COUNT] = firsts[owners] + done, np.minimum(counts[owners] - done, self._item_tokens)
        items[:, POSITION], items[:, TABLE] = starts[owners] + done, origins[owners]
        items[:, BEGIN] = self._first_visible(items[:, POSITION]) // SEGMENT
        items[:, END] = -(-(items[:, POSITION] + items[:, COUNT]) // SEGMENT)
        items = items[np.argsort(-items[:, POSITION], kind="stable")]  # so that the last wave is short
        return lists | {"decodes": self._split(items), "prefills": np.zeros((0, 4), np.int32)}

    def tile_prefixes(self, lists: Lists, tokens: int) -> tuple[PrefixTile, ...]:
        return ()

    def _first_visible(self, positions: NDArray) -> NDArray:
        return np.maximum(positions + 1 - self._window, 0) if self._window else np.zeros_like(positions)

    def _split(self, items: NDArray[np.int32]) -> NDArray[np.int32]:
        """Share out the segments of single tokens with long contexts. This adds at most one wave of items."""
        segments = items[:, END] - items[:, BEGIN]
        most = -(-int(segments.sum()) // self._wave)
        partials = segments * ((segments > most) & (items[:, COUNT] == 1))
        partials *= partials.cumsum() <= MAX_PARTIALS
        if not partials.any():
            return items
        items[:, NUM_PARTIALS], items[:, FIRST_PARTIAL] = partials, partials.cumsum() - partials
        owners, index = _expand(np.maximum(-(-partials // most), 1))
        items = items[owners]
        items[:, BEGIN] += index * most
        items[:, PARTIAL] = items[:, FIRST_PARTIAL] + index * most
        shared = items[:, NUM_PARTIALS] > 0
        items[shared, END] = np.minimum(items[shared, END], items[shared, BEGIN] + most)
        return items


class InvariantMetadataBuilder(MetadataBuilder):
    """Every batch has the tiles of a decode step, and its launcher fuses no multiply with an add."""

    _attention_lists = SegmentLists

    def __init__(self, limits: Limits, adapters: AdapterTable) -> None:
        super().__init__(limits, adapters)
        self.launcher = dataclasses.replace(self.launcher, fp_fusion=False)

    @staticmethod
    def _tile_size(tokens: int) -> int:
        return tile_size(1)

    _shrink_tile_size = _tile_size


def _expand(counts: NDArray) -> tuple[NDArray, NDArray]:
    """For each of sum(counts) things, its owner and its index among that owner's."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
