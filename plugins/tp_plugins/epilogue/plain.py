"""The epilogue whose tail only stores."""

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.epilogue.args import BLOCK_N, EpilogueArgs, launch_options
from tp_plugins.epilogue.kernels import Chunk, ColumnRange, Pointers, load_tile, run_epilogue


@triton.jit
def _store_both(row_ptrs: tl.tensor, index: tl.tensor, left: Chunk, right: Chunk) -> None:
    tl.store(row_ptrs[None, :] + left.columns[:, None], left.acc, left.mask)
    tl.store(row_ptrs[None, :] + right.columns[:, None], right.acc, right.mask)


@triton.jit(do_not_specialize=["module", "chunks"])
def _store_plain(
    out_ptr: tl.tensor, chunks: tl.int32, y_ptr: tl.tensor, shrunk_ptr: tl.tensor, x_squares_ptr: tl.tensor,
    bias_ptr: tl.tensor, tiles_ptr: tl.tensor, table_ptr: tl.tensor, module: tl.int32, CONFIG: tl.constexpr,
    WIDTHS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """y [tokens, splits, sum(WIDTHS)] -> out [tokens, sum(WIDTHS)]. A thread block stays within one section."""
    BN: tl.constexpr = CONFIG.block_n
    tile = load_tile(tiles_ptr, CONFIG, PDL)
    if tile.num_rows > 0:
        span = chunks * (2 * BN)
        first, section, offset, width = tl.program_id(0) * span, 0, 0, WIDTHS[0]
        for later in tl.static_range(1, len(WIDTHS)):
            past = first >= width
            first -= tl.where(past, tl.cdiv(width, span) * span, 0)
            section, offset = section + past.to(tl.int32), offset + tl.where(past, width, 0)
            width = tl.where(past, WIDTHS[later], width)
        run_epilogue(
            Pointers(y_ptr, shrunk_ptr, x_squares_ptr, bias_ptr), table_ptr, module, tile,
            ColumnRange(section, offset, first), ColumnRange(section, offset, first + BN), chunks, width, 2 * BN, BN,
            _store_both, out_ptr + tile.rows * CONFIG.width + offset, CONFIG, PDL,
        )  # fmt: skip


def store_plain(batch: ForwardBatch, args: EpilogueArgs, out: Tensor) -> None:
    totals = [triton.cdiv(width, 2 * BLOCK_N) for width in args.widths]
    chunks = args.chunks_per_block(batch, sum(totals))
    batch.launcher(
        _store_plain, (sum(triton.cdiv(total, chunks) for total in totals), len(batch.tiles)), out,
        *args.kernel_args(batch, out, chunks), WIDTHS=args.widths, **launch_options(batch),
    )  # fmt: skip
