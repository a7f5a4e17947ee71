"""activation(gate) * up, alone or as the tail of an epilogue."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.activation import Activation, Gate
from tp_plugins.adapter_table import USUAL_RANK
from tp_plugins.batch import ForwardBatch
from tp_plugins.epilogue.args import BLOCK_N, EpilogueArgs, launch_options
from tp_plugins.epilogue.kernels import Chunk, ColumnRange, Pointers, load_tile, run_epilogue
from tp_plugins.primitives import release, wait

_GATE_BLOCK = 1024


class _Rows(NamedTuple):
    """For each token of a tile, the start of its row."""

    out_ptrs: tl.tensor
    up_ptrs: tl.tensor  # or an empty tuple, where up comes from the GEMM
    activation: tl.constexpr


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        result = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh u) / 2 is sigmoid(2 u), and the constant is 2 sqrt(2 / pi)
        result = x * tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
    else:
        result = tl.sigmoid(x)
    return result


@triton.jit
def _store_product(rows: _Rows, index: tl.tensor, gate: Chunk, up: Chunk) -> None:
    tl.store(rows.out_ptrs[None, :] + gate.columns[:, None], activate(gate.acc, rows.activation) * up.acc, gate.mask)


@triton.jit(do_not_specialize=["module", "chunks"])
def _act_and_mul(
    out_ptr: tl.tensor, chunks: tl.int32, y_ptr: tl.tensor, shrunk_ptr: tl.tensor, x_squares_ptr: tl.tensor,
    bias_ptr: tl.tensor, tiles_ptr: tl.tensor, table_ptr: tl.tensor, module: tl.int32, CONFIG: tl.constexpr,
    WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """y [tokens, splits, 2 WIDTH] -> out [tokens, WIDTH]. A thread block takes the same columns of gate and of up."""
    BN: tl.constexpr = CONFIG.block_n
    tile = load_tile(tiles_ptr, CONFIG, PDL)
    if tile.num_rows > 0:
        first = tl.program_id(0) * chunks * BN
        run_epilogue(
            Pointers(y_ptr, shrunk_ptr, x_squares_ptr, bias_ptr), table_ptr, module, tile,
            ColumnRange(0, 0, first), ColumnRange(1, WIDTH, first), chunks, WIDTH, BN, BN,
            _store_product, _Rows(out_ptr + tile.rows * WIDTH, (), ACTIVATION), CONFIG, PDL,
        )  # fmt: skip


def act_and_mul(batch: ForwardBatch, args: EpilogueArgs, activation: Activation, out: Tensor) -> None:
    total = triton.cdiv(out.shape[1], BLOCK_N)
    chunks = args.chunks_per_block(batch, total)
    # In prefill, a deferred norm would cost a thread block on each SM for the sake of four registers.
    capped = args.x_squares is not None and not batch.decoding and batch.rank_block == USUAL_RANK
    batch.launcher(
        _act_and_mul, (triton.cdiv(total, chunks), len(batch.tiles)), out, *args.kernel_args(batch, out, chunks),
        WIDTH=out.shape[1], ACTIVATION=activation, **launch_options(batch), **({"maxnreg": 80} if capped else {}),
    )  # fmt: skip


@triton.jit
def _store_gated(rows: _Rows, index: tl.tensor, left: Chunk, right: Chunk) -> None:
    n0, n1 = left.columns[:, None], right.columns[:, None]
    up0, up1 = tl.load(rows.up_ptrs[None, :] + n0, left.mask), tl.load(rows.up_ptrs[None, :] + n1, right.mask)
    tl.store(rows.out_ptrs[None, :] + n0, activate(left.acc, rows.activation) * up0, left.mask)
    tl.store(rows.out_ptrs[None, :] + n1, activate(right.acc, rows.activation) * up1, right.mask)


@triton.jit(do_not_specialize=["module", "chunks"])
def _gate_as_tail(
    out_ptr: tl.tensor, up_ptr: tl.tensor, column: tl.int32, chunks: tl.int32, y_ptr: tl.tensor, shrunk_ptr: tl.tensor,
    x_squares_ptr: tl.tensor, bias_ptr: tl.tensor, tiles_ptr: tl.tensor, table_ptr: tl.tensor, module: tl.int32,
    CONFIG: tl.constexpr, UP_WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """y [tokens, splits, N] and up [tokens, UP_WIDTH] -> out [tokens, N]."""
    BN: tl.constexpr = CONFIG.block_n
    tile = load_tile(tiles_ptr, CONFIG, PDL)
    if tile.num_rows > 0:
        first = tl.program_id(0) * chunks * (2 * BN)
        run_epilogue(
            Pointers(y_ptr, shrunk_ptr, x_squares_ptr, bias_ptr), table_ptr, module, tile,
            ColumnRange(0, 0, first), ColumnRange(0, 0, first + BN), chunks, CONFIG.width, 2 * BN, BN, _store_gated,
            _Rows(out_ptr + tile.rows * CONFIG.width, up_ptr + tile.rows * UP_WIDTH + column, ACTIVATION), CONFIG, PDL,
        )  # fmt: skip


def gate_as_tail(batch: ForwardBatch, args: EpilogueArgs, plugin: Gate, up: Tensor, out: Tensor) -> None:
    total = triton.cdiv(out.shape[1], 2 * BLOCK_N)
    chunks = args.chunks_per_block(batch, total)
    batch.launcher(
        _gate_as_tail, (triton.cdiv(total, chunks), len(batch.tiles)), out, up, plugin.column,
        *args.kernel_args(batch, out, chunks), UP_WIDTH=up.shape[1], ACTIVATION=plugin.activation,
        **launch_options(batch),
    )  # fmt: skip


@triton.jit
def _gate(
    y_ptr: tl.tensor, up_ptr: tl.tensor, out_ptr: tl.tensor, column: tl.int32,
    N: tl.constexpr, UP_WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """y [tokens, N] and up [tokens, UP_WIDTH] -> out [tokens, N]."""
    release(PDL)
    row, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BN + tl.arange(0, BN)
    wait(PDL)
    y, up = tl.load(y_ptr + row * N + n, n < N), tl.load(up_ptr + row * UP_WIDTH + column + n, n < N)
    tl.store(out_ptr + row * N + n, activate(y.to(tl.float32), ACTIVATION) * up, n < N)


def gate(batch: ForwardBatch, plugin: Gate, y: Tensor, up: Tensor, out: Tensor) -> None:
    tokens, width = y.shape
    batch.launcher(
        _gate, (tokens, triton.cdiv(width, _GATE_BLOCK)), y, up, out, plugin.column,
        N=width, UP_WIDTH=up.shape[1], ACTIVATION=plugin.activation, BN=_GATE_BLOCK,
    )  # fmt: skip
