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
    out_ptr: tl.tensor, chunks: tl.int32, y_ptr: tl.tensor, shrunk_ptr: tl.tensor, bias_ptr: tl.tensor,
    tiles_ptr: tl.tensor, table_ptr: tl.tensor, module: tl.int32,
    CONFIG: tl.constexpr, SECTION: tl.constexpr, OFFSET: tl.constexpr, WIDTH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One section of y [tokens, splits, N] -> the same columns of out [tokens, N]."""
    BN: tl.constexpr = CONFIG.block_n
    tile = load_tile(tiles_ptr, CONFIG, PDL)
    if tile.num_rows > 0:
        first = tl.program_id(0) * chunks * (2 * BN)
        run_epilogue(
            Pointers(y_ptr, shrunk_ptr, bias_ptr), table_ptr, module, tile,
            ColumnRange(SECTION, OFFSET, first), ColumnRange(SECTION, OFFSET, first + BN), chunks, WIDTH, 2 * BN, BN,
            _store_both, out_ptr + tile.rows * CONFIG.width + OFFSET, CONFIG, PDL,
        )  # fmt: skip


def store_plain(batch: ForwardBatch, args: EpilogueArgs, out: Tensor) -> None:
    offset = 0
    for section, width in enumerate(args.widths):
        total = triton.cdiv(width, 2 * BLOCK_N)
        chunks = args.chunks_per_block(batch, total)
        batch.launcher(
            _store_plain, (triton.cdiv(total, chunks), len(batch.tiles)), out, *args.kernel_args(batch, out, chunks),
            SECTION=section, OFFSET=offset, WIDTH=width, **launch_options(batch),
        )  # fmt: skip
        offset += width
