"""How the tensor-core kernels for quantised weights divide a GEMM."""

from __future__ import annotations

import dataclasses
import functools

from tp_plugins.gemm.tiling import Tiling, takes_several_waves, tile_tokens
from tp_plugins.launcher import MULTIPROCESSORS
from tp_plugins.quantize import GROUP

FEW_TOKENS = 256


@functools.cache
def fp8_tiling(tokens: int, width: int, depth: int, grouped: bool, narrow: bool, partials: bool) -> Tiling:
    """A `narrow` tiling is for memory-bound GEMMs, and the other for compute-bound ones.

    A GEMM that is rescaled group by group needs registers for two accumulators.
    """
    if not narrow:
        return Tiling(128 if grouped else 256, 128, GROUP, splits=1, stages=3, warps=8)
    block_tokens, block_width = tile_tokens(tokens), 64 if tokens <= 128 else 128
    if grouped or tokens > 64:
        block_depth, stages = GROUP, 4
    elif tokens > 16:
        block_depth, stages = 256, 4
    else:
        block_depth, stages = 512, 3
    if 16 < tokens <= 64 and takes_several_waves(width, block_width):  # so more thread blocks an SM
        stages = 3
    tiling = Tiling(block_tokens, block_width, block_depth, 1, stages, warps=block_width // 16)
    return _split(tiling, tokens, width, depth, MULTIPROCESSORS) if partials else tiling


@functools.cache
def qserve_tiling(tokens: int, width: int, depth: int, partials: bool) -> Tiling:
    """Two thread blocks share an SM, so that one unpacks weights while the other multiplies.

    Memory is faster in long runs, so a step is as deep as shared memory then allows.
    """
    if tokens > FEW_TOKENS:
        return Tiling(128, 128, GROUP, splits=1, stages=3, warps=4)
    if tokens <= 32:
        block_width, block_depth, stages = 64, 512, 3
    elif tokens <= 64:
        block_width, block_depth, stages = 64, 256, 4
    else:
        block_width, block_depth, stages = 128 if takes_several_waves(width, 64) else 64, GROUP, 4
    tiling = Tiling(tile_tokens(tokens), block_width, block_depth, 1, stages, warps=4)
    return _split(tiling, tokens, width, depth, 2 * MULTIPROCESSORS) if partials else tiling


def _split(tiling: Tiling, tokens: int, width: int, depth: int, blocks: int) -> Tiling:
    """Split K until there are about this many thread blocks. The epilogue pays for each split."""
    splits = min(4, blocks // tiling.grid(tokens, width)[0], depth // 512)
    return dataclasses.replace(tiling, splits=max(1, splits))
