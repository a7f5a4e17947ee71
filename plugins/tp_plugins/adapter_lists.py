"""The work lists of the adapter kernels. A run is a range of neighbouring rows with one adapter."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from tp_plugins.adapter_table import GENERAL_BLOCK
from tp_plugins.batch import GEMM_TILE, MAX_DECODE_TILE, Sequences
from tp_plugins.cache_lists import Lists, Shapes


class _Run(NamedTuple):
    first: int
    end: int  # the row after the last
    slot: int


def build(sequences: Sequences, ranks: Sequence[int], tile: int, shrink_tile: int) -> Lists:
    """`ranks` has each slot's highest."""
    runs, end = [], 0
    for slot, run in itertools.groupby(zip(sequences.adapter_slots, sequences.query_lens, strict=True), itemgetter(0)):
        first, end = end, end + sum(map(itemgetter(1), run))
        runs.append(_Run(first, end, slot))
    tiles = _tiles(runs, tile)
    shrinks = [
        (row, rows, slot, rank)
        for row, rows, slot, _ in (tiles if shrink_tile == tile else _tiles(runs, shrink_tile))
        for rank in range(0, ranks[slot], GENERAL_BLOCK)
    ]
    owners, others = _owners(runs if tile > MAX_DECODE_TILE else ())
    lists = {"tiles": tiles, "shrinks": [(len(shrinks), 0, 0, 0), *shrinks]}
    lists |= {"owners": owners, "other_tiles": _tiles(others, tile)}
    return {name: np.array(items, np.int32) for name, items in lists.items()}


def owner_shapes(tokens: int, tiles: int, tile: int) -> Shapes:
    """Room for any batch with so many `tiles`. The edge of a GEMM's tile can cut a run in two."""
    count = -(-tokens // GEMM_TILE) if tile > MAX_DECODE_TILE else 0
    return {"owners": (count, 2), "other_tiles": (count and tiles + count, 4)}


def _tiles(runs: Iterable[_Run], tile: int) -> list[tuple[int, ...]]:
    return [(row, min(tile, end - row), slot, 0) for first, end, slot in runs for row in range(first, end, tile)]


def _owners(runs: Iterable[_Run]) -> tuple[list[tuple[int, ...]], list[_Run]]:
    """The longest run in each of a GEMM's tiles owns it. Also gives the other runs."""
    parts = (
        _Run(max(first, edge), min(end, edge + GEMM_TILE), slot)
        for first, end, slot in runs
        for edge in range(first - first % GEMM_TILE, end, GEMM_TILE)
    )
    owners, others = list[tuple[int, ...]](), []
    for _, inside in itertools.groupby(parts, lambda run: run.first // GEMM_TILE):
        longest, *rest = sorted(inside, key=lambda run: run.first - run.end)
        owners.append((longest.slot, bool(rest)))
        others += rest
    if owners and not others:  # their kernel needs a thread block that waits
        slot, _ = owners[0]
        owners[0], others = (slot, True), [_Run(0, 1, slot)]
    return owners, others
