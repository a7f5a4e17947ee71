"""What a plugin knows about the tokens that it runs on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec
from torch import Tensor

from tp_plugins.adapter_table import GENERAL, GENERAL_BLOCK, AdapterTable
from tp_plugins.launcher import MULTIPROCESSORS, Launcher

BLOCK_SIZE = 64  # tokens in one block of the KV cache
QUERY_BLOCK = 64  # queries in one item of prefill attention
MAX_DECODE_TILE = 16  # tokens
GEMM_TILE = 128  # tokens in a tile of `GatedGemm`'s kernel
PREFIX_TILE = 2048  # queries that attend to their earlier keys in one dense call
MIN_CAUSAL_TILES, MAX_CAUSAL_TILES = 2, 8  # at the start of a sequence, that attend in one causal call
FLAGS = MULTIPROCESSORS, 32  # a cache line for each


def first_visible_block(position: int, window: int) -> int:
    """The block of the earliest token that the one at `position` attends to. A `window` of 0 has no limit."""
    return max(position + 1 - window, 0) // BLOCK_SIZE if window else 0


class CachePlace(NamedTuple):
    """Where a layer finds its blocks: at `part` in each entry of its group's block table."""

    group: int = 0
    part: int = 0
    width: int = 1
    window: int = 0


@dataclass(frozen=True)
class Span:
    """One sequence's tokens in a batch."""

    rows: slice
    start: int
    adapter_slot: int
    block_table: list[int]
    first_block: int  # of the sequence, that the table begins with

    @property
    def source(self) -> int | None:
        """The block with the state that a recurrent layer starts from; None for zeros."""
        return self.block_table[0] if self.start else None

    @property
    def target(self) -> int:
        """The block that gets its state after these tokens. A source that differs must stay as it is."""
        return self.block_table[-1]


class Sequences(msgspec.Struct, frozen=True, array_like=True):
    """The sequences of a batch, a column for each property. Their tokens lie back to back.

    Neighbours that share an adapter share its reads, so callers sort by slot.
    """

    tokens: list[int]  # -1 - i stands for the i-th token that the previous step sampled
    query_lens: list[int]
    num_computed_tokens: list[int]  # the position of each sequence's first token here
    adapter_slots: list[int]
    # One for each sequence, for each cache group in turn; empty for a graph with no cache. A sliding group's begins at
    # the `first_visible_block` of the sequence's first token here.
    block_tables: list[list[int]]

    def spans(self, place: CachePlace = CachePlace()) -> Iterator[Span]:  # noqa: B008
        row, tables = 0, self.block_tables[place.group * len(self.query_lens) :]
        for count, start, adapter_slot, table in zip(
            self.query_lens, self.num_computed_tokens, self.adapter_slots, tables, strict=False
        ):
            blocks, first_block = table[place.part :: place.width], first_visible_block(start, place.window)
            yield Span(slice(row, row + count), start, adapter_slot, blocks, first_block)
            row += count


@dataclass(frozen=True)
class PrefixTile:
    """Items of prefill attention, of one sequence and within PREFIX_TILE rows, that all see its first `num_keys`.

    A `causal` tile is those first `num_keys` tokens themselves, whose attention then needs no further work.
    """

    first_row: int
    num_keys: int
    block_table_offset: int
    items: slice  # of `prefills`, which has the items of no tile first and those of causal tiles last
    causal: bool = False


@dataclass(frozen=True)
class ForwardBatch:
    """A batch as references read it (`sequences`) and as kernels do (int32 tensors on the device).

    Work lists have a fixed length under a CUDA graph; unused items are zero.
    """

    sequences: Sequences
    adapters: AdapterTable
    launcher: Launcher
    tile: int  # the most tokens in a tile: neighbouring rows with one adapter
    shrink_tile: int  # the same for `shrinks`
    rank_limit: int  # of the adapter kernels: one of RANK_LIMITS
    max_context: int  # of any batch

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    adapter_slots: Tensor  # [tokens]
    tiles: Tensor  # [n, 4] first row, rows, slot, unused
    shrinks: Tensor  # [n, 4] first row, rows, slot, first rank; the first item holds only the number of items
    # Empty when `decoding`.
    owners: Tensor  # [n, 2] for each GEMM_TILE rows: the slot that has the most of them, and whether others have any
    other_tiles: Tensor  # as `tiles`, for the rows of those others

    # These differ by layer, and are the first cache's until `for_cache` picks another.
    place: CachePlace
    block_table: Tensor  # every sequence's block numbers, `table_stride` apart
    slot_mapping: Tensor  # [tokens] block * BLOCK_SIZE + offset
    decodes: Tensor  # see decode_items.py
    prefills: Tensor  # [n, 4] first row, rows, first position, offset in `block_table`
    prefix_tiles: tuple[PrefixTile, ...]  # by sequence, and then by keys; none under a CUDA graph
    states: Tensor  # [sequences, 2] the blocks that a recurrent layer reads (-1 for zeros) and writes
    state_lists: Mapping[str, Tensor]  # see state_items.py
    by_cache: Mapping[int, Mapping[str, Any]]  # those fields for each cache; empty if they are the same for all

    prev_sampled_token_ids: Tensor  # the tokens that the previous step sampled
    counters: Tensor  # zeros; a kernel that counts in them sets them back
    flags: Tensor  # FLAGS; likewise zeros, with which a GEMM's warps signal to each other

    def for_cache(self, cache: int) -> ForwardBatch:
        """The batch as the layer with this cache sees it."""
        return replace(self, **self.by_cache[cache]) if self.by_cache else self

    def spans(self) -> Iterator[Span]:
        return self.sequences.spans(self.place)

    @property
    def table_stride(self) -> int:
        return self.place.width

    @property
    def decoding(self) -> bool:
        """Whether tiles are small, as suits a batch with a few tokens for each adapter."""
        return self.tile <= MAX_DECODE_TILE

    @property
    def general(self) -> bool:
        return self.rank_limit == GENERAL

    @property
    def rank_block(self) -> int:
        """The LoRA ranks that a kernel takes at a time."""
        return min(self.rank_limit, GENERAL_BLOCK)

    @property
    def max_rank(self) -> int:
        return self.adapters.max_rank if self.general else self.rank_limit
