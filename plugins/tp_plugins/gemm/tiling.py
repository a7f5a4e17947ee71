"""How the split-K kernel divides a GEMM."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from tp_plugins.launcher import MULTIPROCESSORS

_MAX_TOKENS = 128
# By tokens: a row's bytes in a pipeline stage, and the number of stages.
_PIPELINES = {16: (512, 3), 32: (256, 4), 64: (256, 4), 128: (128, 5)}


@dataclass(frozen=True)
class Tiling:
    """A thread block's tile (BT, BN and BK in the kernels), the splits of K, and Triton's launch options."""

    tokens: int
    width: int
    depth: int
    splits: int
    stages: int
    warps: int

    def grid(self, tokens: int, width: int) -> tuple[int, int]:
        return -(-tokens // self.tokens) * -(-width // self.width), self.splits

    def constants(self, width: int, depth: int) -> dict[str, int]:
        span = -(-depth // (self.depth * self.splits)) * self.depth
        return {
            "N": width, "K": depth, "SPLITS": self.splits, "SPAN": span,
            "BT": self.tokens, "BN": self.width, "BK": self.depth, "num_stages": self.stages, "num_warps": self.warps,
        }  # fmt: skip


def tile_tokens(tokens: int) -> int:
    return min(_MAX_TOKENS, max(16, 1 << (tokens - 1).bit_length()))


def takes_several_waves(width: int, block_width: int) -> bool:
    """Whether there are more thread blocks than run at once, at two on each SM."""
    return width > 2 * MULTIPROCESSORS * block_width


@functools.cache
def split_k_tiling(tokens: int, width: int, depth: int, itemsize: int, roomy: bool = False) -> Tiling | None:
    """The tiling for [tokens, depth] x [width, depth]^T, or None where there are too many tokens for the kernel.

    `roomy` says that it may have 192 KB of an SM's shared memory, and changes only the stages.
    """
    if tokens > _MAX_TOKENS:
        return None
    block_tokens = tile_tokens(tokens)
    # One thread block an SM, with about 100 KB of weights in flight, and room for the LoRA shrink beside it.
    block_width, (row_bytes, stages) = 64, _PIPELINES[block_tokens]
    if takes_several_waves(width, block_width):  # they go faster with two thread blocks an SM
        stages = max(3, stages - 1)
    block_depth, blocks = row_bytes // itemsize, -(-width // block_width)
    splits = max(1, min(8, MULTIPROCESSORS // blocks, depth // (2 * block_depth)))
    if roomy and block_tokens == 64 and blocks <= MULTIPROCESSORS:  # half of a stage is x, so long loops take more
        stages += min(2, depth // (16 * block_depth * splits))
    if block_tokens == 16 and MULTIPROCESSORS < blocks <= 2 * MULTIPROCESSORS:  # or the second wave is far from full
        return Tiling(block_tokens, block_width // 2, block_depth, splits, stages=5, warps=2)
    if block_tokens == 16 and depth <= 4 * block_depth * splits:  # so short a loop gains from an earlier first stage
        block_depth //= 2
    return Tiling(block_tokens, block_width, block_depth, splits, stages, warps=4)
