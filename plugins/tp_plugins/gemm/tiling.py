"""How the split-K kernel divides a product."""

from __future__ import annotations

import functools
from dataclasses import dataclass

_MAX_TOKENS = 64
_TARGET_BLOCKS = 264  # two for each multiprocessor of an H100


@dataclass(frozen=True)
class Tiling:
    tokens: int
    width: int
    depth: int
    splits: int
    stages: int
    warps: int
    prefetch_lines: int  # 128-byte lines of each weight row, asked for before the input is ready


@functools.cache
def skinny_tiling(tokens: int, width: int, depth: int, itemsize: int) -> Tiling | None:
    """The tiling for [tokens, depth] x [width, depth]^T, or None where there are too many tokens for the kernel."""
    if tokens > _MAX_TOKENS:
        return None
    block_tokens = max(16, 1 << (tokens - 1).bit_length())
    block_width, block_depth = 64, 256 // itemsize
    splits = max(1, min(8, _TARGET_BLOCKS // -(-width // block_width), depth // (4 * block_depth)))
    return Tiling(block_tokens, block_width, block_depth, splits, stages=4, warps=4, prefetch_lines=4)
