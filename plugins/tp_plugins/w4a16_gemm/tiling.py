"""Which kernel takes a W4A16 GEMM, and how it divides the work."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from tp_plugins.gemm.tiling import Tiling, takes_several_waves, tile_tokens
from tp_plugins.launcher import MULTIPROCESSORS
from tp_plugins.w4a16_gemm.packing import PIECE

VECTOR_TOKENS = 2  # up to here, no tensor cores
FEW_TOKENS = 256  # up to here, K is split and the LoRA shrink runs beside the GEMM
FUSED_TOKENS = 768  # beyond, it pays to dequantise the weight once and call cuBLAS


@dataclass(frozen=True)
class VectorTiling:
    """A thread block takes `pieces` of each of `rows` rows at a time, and `resident` of them share an SM."""

    pieces: int
    rows: int
    warps: int
    resident: int
    registers: int
    ahead: bool = True

    def splits(self, depth: int) -> int:
        return -(-depth // (PIECE * self.pieces))


@functools.cache
def vector_tiling(tokens: int, width: int, depth: int) -> VectorTiling:
    return VectorTiling(64, 16, 4, 4 if tokens == 1 else 3, 104 if tokens == 1 else 128)


@functools.cache
def mma_tiling(tokens: int, width: int, depth: int, partials: bool) -> Tiling:
    """Two thread blocks share an SM, so that one dequantises while the other multiplies."""
    if tokens > FEW_TOKENS:
        return Tiling(128, 128, 128, splits=1, stages=3, warps=4)
    if tokens <= 32:
        block_width, block_depth, stages = 64, 256, 4
    elif tokens <= 64:
        block_width, block_depth, stages = 64, 128, 4
    else:
        block_width, block_depth, stages = 128 if takes_several_waves(width, 64) else 64, 128, 3
    block_tokens = tile_tokens(tokens)
    blocks = -(-tokens // block_tokens) * -(-width // block_width)
    splits = max(1, min(4, 2 * MULTIPROCESSORS // blocks, depth // 512)) if partials else 1
    return Tiling(block_tokens, block_width, block_depth, splits, stages, warps=4)
