"""How the tensor-core kernels for quantised weights divide a product."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from tp_plugins.quantize import GROUP

FEW_TOKENS = 64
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

    def grid(self, tokens: int, width: int) -> tuple[int, int]:
        return -(-tokens // self.tokens) * -(-width // self.width), self.splits

    def constants(self, width: int, depth: int) -> dict[str, int]:
        span = -(-depth // (self.depth * self.splits)) * self.depth
        return {
            "N": width, "K": depth, "SPLITS": self.splits, "SPAN": span, "LINES": self.prefetch_lines,
            "BT": self.tokens, "BN": self.width, "BK": self.depth, "num_stages": self.stages, "num_warps": self.warps,
        }  # fmt: skip


@functools.cache
def narrow_tiling(tokens: int, width: int, depth: int, grouped: bool, partials: bool) -> Tiling:
    """For the time of reading the weight once. K is split only where an epilogue will sum the `partials`."""
    block_tokens, block_depth = min(FEW_TOKENS, max(16, 1 << (tokens - 1).bit_length())), GROUP if grouped else 256
    blocks = -(-width // 64) * -(-tokens // block_tokens)
    splits = max(1, min(8, _TARGET_BLOCKS // blocks, depth // 512)) if partials else 1
    return Tiling(block_tokens, 64, block_depth, splits, stages=4, warps=4, prefetch_lines=4)


def wide_tiling(rescaled: bool) -> Tiling:
    """For the tensor cores' rate. A product that is `rescaled` group by group needs registers for two sums."""
    return Tiling(128 if rescaled else 256, 128, GROUP, splits=1, stages=3, warps=8, prefetch_lines=0)
