"""The arguments of an epilogue kernel, and how it divides the work among thread blocks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from tp_plugins.batch import ForwardBatch

BLOCK_N = 64  # columns in a chunk, unless the tail decides
_MAX_CHUNKS = 16
_WARPS_PER_SM = 64  # the occupancy to aim at


class EpilogueConfig(NamedTuple):
    """The compile-time constants of an epilogue kernel."""

    width: int
    splits: int  # of the GEMM's K
    beside_gemm: bool  # it starts after the GEMM has waited, so what came before the GEMM is complete
    norm_parts: int  # terms of the mean square of a deferred norm, or 0
    sections: int  # modules in the fused layer
    shrink_splits: int  # 0 without LoRA
    general: bool
    rank_block: int
    max_rank: int
    modules: int  # in one slot of the adapter table
    dora: bool
    bias: bool
    block_m: int  # tokens in a tile
    block_n: int  # columns in a chunk
    one_chunk: bool  # for each thread block


def launch_options(batch: ForwardBatch, block_n: int = BLOCK_N) -> dict[str, int]:
    """Wider chunks get more warps, so that a thread's part still fits its registers."""
    return {"num_warps": (2 if batch.decoding else 4) * max(1, block_n // BLOCK_N), "num_stages": 1}


@dataclass(frozen=True)
class EpilogueArgs:
    """A GEMM's output `y`, and what to apply to it before the tail."""

    y: Tensor
    widths: tuple[int, ...]
    module: int = 0
    shrunk: Tensor | None = None
    dora: bool = False
    bias: Tensor | None = None
    x_squares: Tensor | None = None

    @property
    def splits(self) -> int:
        return self.y.shape[1] if self.y.dim() == 3 else 1

    def chunks_per_block(self, batch: ForwardBatch, chunks: int, block_n: int = BLOCK_N) -> int:
        """Of a row's `chunks`, how many one thread block loops over. Partial sums pipeline badly."""
        if batch.decoding and self.splits > 1:
            return 1
        blocks = _WARPS_PER_SM * batch.launcher.multiprocessors // launch_options(batch, block_n)["num_warps"]
        return min(_MAX_CHUNKS, -(-chunks * len(batch.tiles) // blocks))

    def kernel_args(self, batch: ForwardBatch, out: Tensor, chunks: int, block_n: int = BLOCK_N) -> tuple[Any, ...]:
        """chunks, y, shrunk, x_squares, bias, tiles, table, module and CONFIG. `out` stands in for no bias."""
        config = EpilogueConfig(
            width=self.y.shape[-1],
            splits=self.splits,
            beside_gemm=self.y.dim() == 3,
            norm_parts=0 if self.x_squares is None else self.x_squares.shape[1],
            sections=len(self.widths),
            shrink_splits=0 if self.shrunk is None else self.shrunk.shape[2],
            general=batch.general,
            rank_block=batch.rank_block,
            max_rank=batch.max_rank,
            modules=batch.adapters.modules,
            dora=self.dora,
            bias=self.bias is not None,
            block_m=batch.tile,
            block_n=block_n,
            one_chunk=batch.decoding and chunks == 1,
        )
        bias = out if self.bias is None else self.bias
        shrunk = self.y if self.shrunk is None else self.shrunk
        x_squares = self.y if self.x_squares is None else self.x_squares
        return chunks, self.y, shrunk, x_squares, bias, batch.tiles, batch.adapters.entries, self.module, config
