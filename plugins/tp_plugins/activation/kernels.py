"""silu(gate) * up, as the tail of an epilogue."""

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.epilogue.args import BLOCK_N, EpilogueArgs, launch_options
from tp_plugins.epilogue.kernels import Chunk, ColumnRange, Pointers, load_tile, run_epilogue


@triton.jit
def _store_gated(row_ptrs: tl.tensor, index: tl.tensor, gate: Chunk, up: Chunk) -> None:
    tl.store(row_ptrs[None, :] + gate.columns[:, None], gate.acc * tl.sigmoid(gate.acc) * up.acc, gate.mask)


@triton.jit(do_not_specialize=["module", "chunks"])
def _silu_mul(
    out_ptr: tl.tensor, chunks: tl.int32, y_ptr: tl.tensor, shrunk_ptr: tl.tensor, bias_ptr: tl.tensor,
    tiles_ptr: tl.tensor, table_ptr: tl.tensor, module: tl.int32,
    CONFIG: tl.constexpr, WIDTH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """y [tokens, splits, 2 WIDTH] -> out [tokens, WIDTH]. A thread block takes the same columns of gate and of up."""
    BN: tl.constexpr = CONFIG.block_n
    tile = load_tile(tiles_ptr, CONFIG, PDL)
    if tile.num_rows > 0:
        first = tl.program_id(0) * chunks * BN
        run_epilogue(
            Pointers(y_ptr, shrunk_ptr, bias_ptr), table_ptr, module, tile,
            ColumnRange(0, 0, first), ColumnRange(1, WIDTH, first), chunks, WIDTH, BN, BN,
            _store_gated, out_ptr + tile.rows * WIDTH, CONFIG, PDL,
        )  # fmt: skip


def silu_mul(batch: ForwardBatch, args: EpilogueArgs, out: Tensor) -> None:
    total = triton.cdiv(out.shape[1], BLOCK_N)
    chunks = args.chunks_per_block(batch, total)
    batch.launcher(
        _silu_mul, (triton.cdiv(total, chunks), len(batch.tiles)), out, *args.kernel_args(batch, out, chunks),
        WIDTH=out.shape[1], **launch_options(batch),
    )  # fmt: skip
