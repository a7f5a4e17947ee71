"""The epilogue that has no tail."""

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.epilogue.kernels import finish, load_tile
from tp_plugins.epilogue.stages import COLUMNS, Stages, launch_options


@triton.jit
def _store_both(tail: tl.tuple, chunk: tl.tensor, left: tl.tuple, right: tl.tuple) -> None:
    tl.store(tail[0][None, :] + left[1][:, None], left[0], left[2])
    tl.store(tail[0][None, :] + right[1][:, None], right[0], right[2])


@triton.jit(do_not_specialize=["module", "chunks"])
def _store_plain(
    out: tl.tensor, chunks: tl.int32, y: tl.tensor, shrunk: tl.tensor, bias: tl.tensor, tiles: tl.tensor,
    table: tl.tensor, module: tl.int32, HOW: tl.constexpr, SECTION: tl.constexpr, OFFSET: tl.constexpr,
    WIDTH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One section of y [tokens, splits, N] -> the same columns of out [tokens, N]."""
    BN: tl.constexpr = HOW.columns
    rows, live, adapter_slot, count = load_tile(tiles, HOW, PDL)
    if count > 0:
        first = tl.program_id(0) * chunks * (2 * BN)
        finish(
            (y, shrunk, bias), table, module, adapter_slot, (rows, live),
            ((SECTION, OFFSET, first), (SECTION, OFFSET, first + BN)), chunks, WIDTH, 2 * BN, BN,
            _store_both, (out + rows * HOW.width + OFFSET,), HOW, PDL,
        )  # fmt: skip


def store_plain(batch: ForwardBatch, stages: Stages, out: Tensor) -> None:
    offset = 0
    for section, width in enumerate(stages.widths):
        total = triton.cdiv(width, 2 * COLUMNS)
        chunks = stages.chunks_each(batch, total)
        batch.launcher(
            _store_plain, (triton.cdiv(total, chunks), len(batch.tiles)), out, *stages.arguments(batch, out, chunks),
            SECTION=section, OFFSET=offset, WIDTH=width, **launch_options(batch),
        )  # fmt: skip
        offset += width
