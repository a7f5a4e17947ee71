"""silu(gate) * up, as the tail of an epilogue."""

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import Batch
from tp_plugins.epilogue.kernels import Stages, block_shape, finish_pair, load_tile


@triton.jit(do_not_specialize=["module"])
def _silu_mul(
    out: tl.tensor, y: tl.tensor, shrunk: tl.tensor, bias: tl.tensor, tiles: tl.tensor, table: tl.tensor,
    module: tl.int32, HOW: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """y [tokens, splits, 2 WIDTH] -> out [tokens, WIDTH]. A block finishes the same columns of gate and of up."""
    rows, live, slot, count = load_tile(tiles, TILE, PDL)
    if count > 0:
        n = tl.program_id(0) * BN + tl.arange(0, BN)
        inside = n < WIDTH
        gate, up = finish_pair(
            y, shrunk, bias, table, module, rows, live, slot, (0, 0, n, inside), (1, WIDTH, n, inside), HOW, PDL
        )
        tl.store(
            out + rows[:, None] * WIDTH + n[None, :], gate * tl.sigmoid(gate) * up, live[:, None] & inside[None, :]
        )


def silu_mul(batch: Batch, stages: Stages, out: Tensor) -> None:
    width = out.shape[1]
    block, warps = block_shape(batch, 2 * width)
    batch.launcher(
        _silu_mul, (triton.cdiv(width, block), len(batch.tiles)), out, *stages.arguments(batch, out),
        WIDTH=width, TILE=batch.tile, BN=block, num_warps=warps, num_stages=1,
    )  # fmt: skip
