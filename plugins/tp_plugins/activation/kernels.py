"""silu(gate) * up, as the tail of an epilogue."""

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.epilogue.kernels import finish, load_tile
from tp_plugins.epilogue.stages import COLUMNS, Stages, launch_options


@triton.jit
def _store_gated(tail: tl.tuple, chunk: tl.tensor, left: tl.tuple, right: tl.tuple) -> None:
    gate, n, mask = left
    tl.store(tail[0][None, :] + n[:, None], gate * tl.sigmoid(gate) * right[0], mask)


@triton.jit(do_not_specialize=["module", "chunks"])
def _silu_mul(
    out: tl.tensor, chunks: tl.int32, y: tl.tensor, shrunk: tl.tensor, bias: tl.tensor, tiles: tl.tensor,
    table: tl.tensor, module: tl.int32, HOW: tl.constexpr, WIDTH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """y [tokens, splits, 2 WIDTH] -> out [tokens, WIDTH]. A block finishes the same columns of gate and of up."""
    BN: tl.constexpr = HOW.columns
    rows, live, adapter_slot, count = load_tile(tiles, HOW, PDL)
    if count > 0:
        first = tl.program_id(0) * chunks * BN
        finish(
            (y, shrunk, bias), table, module, adapter_slot, (rows, live), ((0, 0, first), (1, WIDTH, first)),
            chunks, WIDTH, BN, BN, _store_gated, (out + rows * WIDTH,), HOW, PDL,
        )  # fmt: skip


def silu_mul(batch: ForwardBatch, stages: Stages, out: Tensor) -> None:
    total = triton.cdiv(out.shape[1], COLUMNS)
    chunks = stages.chunks_each(batch, total)
    batch.launcher(
        _silu_mul, (triton.cdiv(total, chunks), len(batch.tiles)), out, *stages.arguments(batch, out, chunks),
        WIDTH=out.shape[1], **launch_options(batch),
    )  # fmt: skip
