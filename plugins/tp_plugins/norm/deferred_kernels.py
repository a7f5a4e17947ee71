"""The epilogue that adds the residual, and leaves the norm's division to the next."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Tensors
from tp_plugins.epilogue.args import EpilogueArgs, launch_options
from tp_plugins.epilogue.kernels import Chunk, ColumnRange, Pointers, load_tile, run_epilogue
from tp_plugins.norm.deferred import PART, DeferredRmsNorm
from tp_plugins.primitives import table_entry, weight_or_replacement


class _NormConfig(NamedTuple):
    width: int
    parts: int
    eps: float
    offset: float
    scale: float


class _Operands(NamedTuple):
    """Of one chunk."""

    residual: tl.tensor
    weight: tl.tensor


class _Rows(NamedTuple):
    """For each token of a tile, the start of its row."""

    residual_ptrs: tl.tensor
    weighted_ptrs: tl.tensor
    summed_ptrs: tl.tensor
    mean_square_ptrs: tl.tensor  # the thread block's first part
    weight_ptr: tl.tensor
    mask: tl.tensor
    parts_left: tl.tensor
    preloaded: tl.tuple  # the two chunks' operands, or nothing
    norm: tl.constexpr


@triton.jit
def _load_operands(
    residual_ptrs: tl.tensor, weight_ptr: tl.tensor, n: tl.tensor, row_mask: tl.tensor, NORM: tl.constexpr
) -> _Operands:
    inside = n[:, None] < NORM.width
    residual = tl.load(residual_ptrs[None, :] + n[:, None], inside & row_mask[None, :], 0.0)
    return _Operands(residual, tl.load(weight_ptr + n, n < NORM.width, 0.0))


@triton.jit
def _store_chunk(rows: _Rows, chunk: Chunk, operands: _Operands) -> tl.tensor:
    """Gives the squares."""
    h, n = operands.residual.to(tl.float32) + rows.norm.scale * chunk.acc, chunk.columns[:, None]
    tl.store(rows.summed_ptrs[None, :] + n, h, chunk.mask)
    tl.store(
        rows.weighted_ptrs[None, :] + n, h * (operands.weight.to(tl.float32) + rows.norm.offset)[:, None], chunk.mask
    )
    return h * h


@triton.jit
def _store_both(rows: _Rows, index: tl.tensor, left: Chunk, right: Chunk) -> None:
    if len(rows.preloaded) > 0:
        operands0, operands1 = rows.preloaded
    else:
        operands0 = _load_operands(rows.residual_ptrs, rows.weight_ptr, left.columns, rows.mask, rows.norm)
        operands1 = _load_operands(rows.residual_ptrs, rows.weight_ptr, right.columns, rows.mask, rows.norm)
    squares = tl.sum(_store_chunk(rows, left, operands0) + _store_chunk(rows, right, operands1), 0)
    if index < rows.parts_left:
        tl.store(rows.mean_square_ptrs + index, squares / rows.norm.width + rows.norm.eps / rows.norm.parts, rows.mask)


@triton.jit(do_not_specialize=["norm_module", "module", "chunks"])
def _add_and_weigh(
    residual_ptr: tl.tensor, weight_ptr: tl.tensor, weighted_ptr: tl.tensor, summed_ptr: tl.tensor,
    out_squares_ptr: tl.tensor, norm_module: tl.int32, chunks: tl.int32, y_ptr: tl.tensor, shrunk_ptr: tl.tensor,
    x_squares_ptr: tl.tensor, bias_ptr: tl.tensor, tiles_ptr: tl.tensor, table_ptr: tl.tensor, module: tl.int32,
    CONFIG: tl.constexpr, NORM: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """y [tokens, splits, N] and residual [tokens, N] -> weighted and summed [tokens, N], and squares [tokens, parts].

    In a decode step the residual and the norm's weight are in registers before the GEMM ends.
    """
    BN: tl.constexpr = CONFIG.block_n
    tile = load_tile(tiles_ptr, CONFIG, PDL)
    if tile.num_rows > 0:
        part = tl.program_id(0) * chunks
        first, starts = part * (2 * BN), tile.rows * NORM.width
        weight = weight_or_replacement(
            weight_ptr, table_entry(table_ptr, tile.adapter_slot, norm_module, CONFIG.modules)
        )
        if CONFIG.one_chunk and CONFIG.beside_gemm:
            n = first + tl.arange(0, BN)
            preloaded = (
                _load_operands(residual_ptr + starts, weight, n, tile.mask, NORM),
                _load_operands(residual_ptr + starts, weight, n + BN, tile.mask, NORM),
            )
        else:
            preloaded = ()  # type: ignore[assignment]
        squares_ptrs = out_squares_ptr + tile.rows * NORM.parts + part
        run_epilogue(
            Pointers(y_ptr, shrunk_ptr, x_squares_ptr, bias_ptr), table_ptr, module, tile, ColumnRange(0, 0, first),
            ColumnRange(0, 0, first + BN), chunks, NORM.width, 2 * BN, BN, _store_both,
            _Rows(
                residual_ptr + starts, weighted_ptr + starts, summed_ptr + starts, squares_ptrs, weight, tile.mask,
                NORM.parts - part, preloaded, NORM,
            ),
            CONFIG, PDL,
        )  # fmt: skip


def add_and_weigh(
    batch: ForwardBatch, args: EpilogueArgs, norm: DeferredRmsNorm, inputs: Tensors, outputs: Sequence[Tensor]
) -> None:
    width, parts = outputs[0].shape[1], outputs[2].shape[1]
    chunks = args.chunks_per_block(batch, parts)
    batch.launcher(
        _add_and_weigh, (triton.cdiv(parts, chunks), len(batch.tiles)), inputs["residual"], inputs["weight"], *outputs,
        norm.module, *args.kernel_args(batch, outputs[0], chunks, PART // 2),
        NORM=_NormConfig(width, parts, norm.eps, norm.offset, norm.scale), **launch_options(batch),
    )  # fmt: skip
