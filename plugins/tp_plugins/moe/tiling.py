"""How the experts' GEMMs are divided among thread blocks."""

from __future__ import annotations

from typing import NamedTuple

MAX_DIRECT_TOKENS = 4
MAX_DIRECT_RANK = 32  # each thread block repeats the shrink, so A must stay small beside its rows of the weight
PREFETCH_BYTES = 16 << 20  # of `down`, which cover the gap between the direct path's two GEMMs


class Tile(NamedTuple):
    """A thread block's rows of the weight, the bytes of an activation's row in a pipeline stage, and launch options."""

    width: int
    row_bytes: int
    stages: int
    warps: int = 4


class Tiling(NamedTuple):
    tokens: int  # of one expert, in a tile
    gate_up: Tile
    down: Tile
    shrink: Tile = Tile(0, 256, 3)
    lanes: int = 4  # thread blocks that share the adapters of a tile in the shrink


DIRECT = Tiling(16, Tile(64, 256, 4), Tile(64, 256, 3))
DIRECT_MXFP4 = Tiling(16, Tile(32, 256, 4, 2), Tile(32, 256, 4, 2))
# By the most tokens that an expert gets on average. A tile has room for more, so that few experts need a second one.
_GROUPED = {
    8: Tiling(16, Tile(128, 256, 3), Tile(128, 256, 3)),
    20: Tiling(32, Tile(64, 256, 4), Tile(64, 256, 3)),
    48: Tiling(64, Tile(128, 128, 4), Tile(128, 128, 3)),
}
_PREFILL = Tiling(128, Tile(128, 128, 3), Tile(128, 128, 3), Tile(0, 128, 3))


def grouped_tiling(assignments: int, experts: int) -> Tiling:
    return next((tiling for most, tiling in _GROUPED.items() if assignments <= most * experts), _PREFILL)


def max_tiles(assignments: int, experts: int, tile_tokens: int) -> int:
    """However the tokens are routed."""
    busy = min(assignments, experts)
    return busy + (assignments - busy) // tile_tokens
