"""What a plugin knows about the tokens that it runs on."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
from torch import Tensor

from tp_plugins.adapter_table import GENERAL, GENERAL_BLOCK, AdapterTable
from tp_plugins.launcher import MULTIPROCESSORS, Launcher

BLOCK_SIZE = 64  # tokens in one block of the KV cache
QUERY_BLOCK = 64  # queries in one item of prefill attention
PREFIX_TILE = 2048  # queries that attend to their earlier keys in one dense call
FLAGS = MULTIPROCESSORS, 32  # a cache line for each


@dataclass(frozen=True)
class Span:
    """One sequence's tokens in a batch."""

    rows: slice
    start: int
    adapter_slot: int
    block_table: list[int]


class Sequences(msgspec.Struct, frozen=True, array_like=True):
    """The sequences of a batch, a column for each property. Their tokens lie back to back.

    Neighbours that share an adapter share its reads, so callers sort by slot.
    """

    tokens: list[int]  # -1 - i stands for the i-th token that the previous step sampled
    query_lens: list[int]
    num_computed_tokens: list[int]  # the position of each sequence's first token here
    adapter_slots: list[int]
    block_tables: list[list[int]]  # empty for a graph without attention

    def spans(self) -> Iterator[Span]:
        row = 0
        for count, start, adapter_slot, blocks in zip(
            self.query_lens, self.num_computed_tokens, self.adapter_slots, self.block_tables, strict=True
        ):
            yield Span(slice(row, row + count), start, adapter_slot, blocks)
            row += count


@dataclass(frozen=True)
class PrefixTile:
    """Items of prefill attention, of one sequence and within PREFIX_TILE rows, that all see its first `num_keys`."""

    first_row: int
    num_keys: int
    block_table_offset: int
    items: slice  # of `prefills`, which has the items of no tile first


@dataclass(frozen=True)
class ForwardBatch:
    """A batch as references read it (`sequences`) and as kernels do (int32 tensors on the device).

    Work lists have a fixed length under a CUDA graph; unused items are zero.
    """

    sequences: Sequences
    adapters: AdapterTable
    launcher: Launcher
    tile: int  # the most tokens in a tile: neighbouring rows with one adapter
    rank_limit: int  # of the adapter kernels: one of RANK_LIMITS
    max_context: int  # of any batch
    prefix_tiles: tuple[PrefixTile, ...]  # in the order of their rows; none under a CUDA graph

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    adapter_slots: Tensor  # [tokens]
    slot_mapping: Tensor  # [tokens] block * BLOCK_SIZE + offset
    tiles: Tensor  # [n, 4] first row, rows, slot, unused
    shrinks: Tensor  # [n, 4] first row, rows, slot, first rank; the first item holds only the number of items
    decodes: Tensor  # see decode_items.py
    prefills: Tensor  # [n, 4] first row, rows, first position, offset in `blocks`
    block_table: Tensor  # every sequence's block numbers

    prev_sampled_token_ids: Tensor  # the tokens that the previous step sampled
    counters: Tensor  # zeros; a kernel that counts in them sets them back
    flags: Tensor  # FLAGS; likewise zeros, with which a GEMM's warps signal to each other

    @property
    def decoding(self) -> bool:
        """Whether tiles are small, as suits a batch with a few tokens for each adapter."""
        return self.tile <= 16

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
