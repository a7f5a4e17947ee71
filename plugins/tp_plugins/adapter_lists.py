"""The work lists of the adapter kernels. A run is a range of neighbouring rows with one adapter."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from operator import itemgetter

import numpy as np

from tp_plugins.adapter_table import GENERAL_BLOCK
from tp_plugins.batch import GEMM_TILE, MAX_DECODE_TILE, Sequences
from tp_plugins.cache_lists import Lists, Shapes

_Run = tuple[int, int, int]  # the first row, the row after the last, and the slot


def build(sequences: Sequences, ranks: Sequence[int], tile: int, shrink_tile: int) -> Lists:
    """`ranks` has each slot's highest."""
    runs, end = [], 0
    for slot, run in itertools.groupby(zip(sequences.adapter_slots, sequences.query_lens, strict=True), itemgetter(0)):
        first, end = end, end + sum(map(itemgetter(1), run))
        runs.append((first, end, slot))
    shrinks = [
        (row, rows, slot, rank)
        for row, rows, slot, _ in _tiles(runs, shrink_tile)
        for rank in range(0, ranks[slot], GENERAL_BLOCK)
    ]
    owners, others = _owners(runs if tile > MAX_DECODE_TILE else ())
    lists = {"tiles": _tiles(runs, tile), "shrinks": [(len(shrinks), 0, 0, 0), *shrinks]}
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
        (max(first, edge), min(end, edge + GEMM_TILE), slot)
        for first, end, slot in runs
        for edge in range(first - first % GEMM_TILE, end, GEMM_TILE)
    )
    owners, others = list[tuple[int, ...]](), []
    for _, inside in itertools.groupby(parts, lambda run: run[0] // GEMM_TILE):
        longest, *rest = sorted(inside, key=lambda run: run[0] - run[1])
        owners.append((longest[2], bool(rest)))
        others += rest
    if owners and not others:  # their kernel needs a thread block that waits
        owners[0], others = (owners[0][0], True), [(0, 1, owners[0][0])]
    return owners, others
