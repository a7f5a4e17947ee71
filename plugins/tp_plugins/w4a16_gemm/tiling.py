"""Which kernel takes a W4A16 GEMM, and how it divides the work."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from tp_plugins.gemm.tiling import Tiling, tile_tokens
from tp_plugins.launcher import MULTIPROCESSORS
from tp_plugins.w4a16_gemm.packing import PIECE

VECTOR_TOKENS = 2  # up to here, no tensor cores
FEW_TOKENS = 256  # up to here, K is split and the LoRA shrink runs beside the GEMM
FUSED_TOKENS = 384  # beyond, it pays to dequantise the weight once and call cuBLAS
# By tokens: the inputs in a pipeline stage, and the number of stages.
_PIPELINES = {16: (512, 3), 32: (256, 4), 64: (128, 4), 128: (128, 3)}


@dataclass(frozen=True)
class VectorTiling:
    """A thread block takes `pieces` of each of `rows` rows at a time, and `resident` of them share an SM."""

    pieces: int
    rows: int
    warps: int
    resident: int
    registers: int

    def splits(self, depth: int) -> int:
        return -(-depth // (PIECE * self.pieces))


def vector_tiling(tokens: int, width: int, depth: int) -> VectorTiling:
    return VectorTiling(64, 32, 8, 2, 104) if tokens == 1 else VectorTiling(32, 16, 4, 4, 96)


@functools.cache
def mma_tiling(tokens: int, width: int, depth: int, itemsize: int, partials: bool, roomy: bool = True) -> Tiling:
    """Two thread blocks share an SM, so that one dequantises while the other multiplies. `roomy` changes no split."""
    block_tokens = tile_tokens(tokens)
    block_depth, stages = _PIPELINES[block_tokens] if itemsize == 2 else (PIECE, 3)  # float32 has no tensor cores
    if not roomy and block_depth > 128:  # there, Triton 3.6 passes the dequantised tile through shared memory
        block_depth //= 2
    blocks = -(-tokens // block_tokens) * -(-width // 64)
    splits = min(4, 2 * MULTIPROCESSORS // blocks, depth // 512) if partials and tokens <= FEW_TOKENS else 1
    return Tiling(block_tokens, 64, block_depth, max(1, splits), stages, warps=4)
