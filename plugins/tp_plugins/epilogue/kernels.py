"""What every epilogue kernel shares: the sum over split-K, the LoRA expand, DoRA's gain, the shift and the bias.

A thread block takes one tile of tokens (all with one adapter) and two ranges of columns, a chunk at a time, because
the tails need pairs: gate and up, or the halves of a head. Chunks are [columns, tokens], so that few tokens waste
little of the tensor core.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tp_plugins.primitives import GAIN, RANK, SHIFT, B, as_pointer, only_if, opaque, release, table_entry, wait


class Pointers(NamedTuple):
    y: tl.tensor  # [tokens, splits, width]
    shrunk: tl.tensor  # [tokens, sections, shrink_splits, max_rank]
    x_squares: tl.tensor  # [tokens, norm_parts]
    bias: tl.tensor  # [width]


class Tile(NamedTuple):
    rows: tl.tensor
    mask: tl.tensor
    adapter_slot: tl.tensor
    num_rows: tl.tensor


class ColumnRange(NamedTuple):
    section: tl.tensor  # which module of the fused layer
    offset: tl.tensor  # the section's first column in y
    start: tl.tensor  # the range's first column within the section; a vector of them makes a range with gaps


class Chunk(NamedTuple):
    """What a tail receives."""

    acc: tl.tensor  # float32 [columns, tokens]
    columns: tl.tensor  # within the section
    mask: tl.tensor


class _Adapter(NamedTuple):
    """One entry of the adapter table."""

    rank: tl.tensor
    b_address: tl.tensor
    gain_address: tl.tensor
    shift_address: tl.tensor


class _Weights(NamedTuple):
    """An adapter's, for the columns of a chunk."""

    b: tl.tensor  # the first block of ranks
    gain: tl.tensor
    shift: tl.tensor


@triton.jit
def load_tile(tiles_ptr: tl.tensor, CONFIG: tl.constexpr, PDL: tl.constexpr) -> Tile:
    release(PDL)
    item = tiles_ptr + tl.program_id(1) * 4
    first, num_rows, adapter_slot = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    t = tl.arange(0, tl.constexpr(CONFIG.block_m))
    return Tile((first + t).to(tl.int64), t < num_rows, adapter_slot, num_rows)


@triton.jit
def _load_adapter(table_ptr: tl.tensor, adapter_slot: tl.tensor, module: tl.tensor, CONFIG: tl.constexpr) -> _Adapter:
    """Without LoRA and DoRA, `module` means nothing and may lie outside the table."""
    entry, lora = table_entry(table_ptr, adapter_slot, module, CONFIG.modules), CONFIG.shrink_splits > 0
    return _Adapter(
        tl.multiple_of(tl.load(entry + RANK, lora, 0).to(tl.int32), 8),
        tl.load(entry + B, lora, 0),
        tl.load(entry + GAIN, CONFIG.dora, 0),
        tl.load(entry + SHIFT, CONFIG.dora, 0),
    )


@triton.jit
def _load_shrunk(
    ptrs: Pointers, tile: Tile, section: tl.tensor, rank: tl.tensor, first_rank: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """[a block of ranks, tokens], summed over its splits."""
    r = first_rank + tl.arange(0, tl.constexpr(CONFIG.rank_block))[:, None]
    at = ptrs.shrunk + (tile.rows[None, :] * CONFIG.sections + section) * (CONFIG.shrink_splits * CONFIG.max_rank) + r
    total = tl.load(at, tile.mask[None, :] & (r < rank), 0.0)
    for split in tl.static_range(1, tl.constexpr(CONFIG.shrink_splits)):
        total += tl.load(at + split * CONFIG.max_rank, tile.mask[None, :] & (r < rank), 0.0)
    return total


@triton.jit
def _load_b(
    adapter: _Adapter, first_rank: tl.tensor, n: tl.tensor, n_mask: tl.tensor, DTYPE: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    """[columns, a block of ranks]"""
    rank, r = adapter.rank, first_rank + tl.arange(0, tl.constexpr(CONFIG.rank_block))[None, :]
    return tl.load(as_pointer(adapter.b_address, DTYPE) + n[:, None] * rank + r, n_mask[:, None] & (r < rank), 0.0)


@triton.jit
def _load_weights(
    adapter: _Adapter, n: tl.tensor, n_mask: tl.tensor, DTYPE: tl.constexpr, CONFIG: tl.constexpr
) -> _Weights:
    gains, shifts = adapter.gain_address, adapter.shift_address
    gain = tl.load(as_pointer(gains, tl.float32) + n, only_if(n_mask, gains != 0), 0.0)
    shift = tl.load(as_pointer(shifts, tl.float32) + n, only_if(n_mask, shifts != 0), 0.0)
    return _Weights(_load_b(adapter, 0, n, n_mask, DTYPE, CONFIG), tl.where(gains != 0, gain, 1.0), shift)


@triton.jit
def _load_gemm_output(ptrs: Pointers, tile: Tile, n: tl.tensor, n_mask: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Columns `n` of y, summed over its splits."""
    at = ptrs.y + tile.rows[None, :] * (CONFIG.splits * CONFIG.width) + n[:, None]
    mask = n_mask[:, None] & tile.mask[None, :]
    total = tl.load(at, mask, 0.0)
    for split in tl.static_range(1, tl.constexpr(CONFIG.splits)):
        total = total.to(tl.float32) + tl.load(at + split * CONFIG.width, mask, 0.0)
    return total


@triton.jit
def _wait_for_gemm(ptrs: Pointers, tile: Tile, CONFIG: tl.constexpr, PDL: tl.constexpr) -> tl.tensor:
    """Gives each token's 1 / RMS, if its norm was deferred."""
    if not CONFIG.beside_gemm:
        wait(PDL)
    if CONFIG.norm_parts > 0:
        part = tl.arange(0, tl.constexpr(triton.next_power_of_2(CONFIG.norm_parts)))[:, None]
        at = ptrs.x_squares + tile.rows[None, :] * CONFIG.norm_parts + part
        terms = tl.load(at, tile.mask[None, :] & (part < CONFIG.norm_parts), 0.0, cache_modifier=".cg")
        inverse_rms = tl.rsqrt(tl.where(tile.mask, tl.sum(terms, 0), 1.0))
    else:
        inverse_rms = 1.0
    if CONFIG.beside_gemm:
        wait(PDL)
    return inverse_rms


@triton.jit
def _expand(
    y: tl.tensor, shrunk: tl.tensor, inverse_rms: tl.tensor, weights: _Weights, ptrs: Pointers, tile: Tile,
    columns: ColumnRange, adapter: _Adapter, n: tl.tensor, n_mask: tl.tensor, CONFIG: tl.constexpr,
    HIGH_RANK: tl.constexpr, PDL: tl.constexpr,
) -> Chunk:  # fmt: skip
    """gain * (y + B shrunk) / RMS + shift + bias. With HIGH_RANK, the adapter may have several blocks of ranks."""
    dtype: tl.constexpr = ptrs.bias.dtype.element_ty
    acc = y.to(tl.float32)
    if CONFIG.shrink_splits > 0:
        acc = tl.dot(weights.b, shrunk.to(dtype), acc, input_precision="ieee")
        if HIGH_RANK:
            for first_rank in range(CONFIG.rank_block, adapter.rank, CONFIG.rank_block):
                b = _load_b(adapter, first_rank, n, n_mask, dtype, CONFIG)
                more = opaque(_load_shrunk(ptrs, tile, columns.section, adapter.rank, first_rank, CONFIG), PDL)
                acc = tl.dot(b, more.to(dtype), acc, input_precision="ieee")
    if CONFIG.norm_parts > 0:
        acc *= inverse_rms[None, :]
    if CONFIG.dora:
        acc *= weights.gain[:, None]
        if CONFIG.general:
            acc += weights.shift[:, None]
    if CONFIG.bias:
        acc += tl.load(ptrs.bias + columns.offset + n, n_mask, 0.0).to(tl.float32)[:, None]
    return Chunk(acc, n, n_mask[:, None] & tile.mask[None, :])


@triton.jit
def _many_chunks(
    ptrs: Pointers, tile: Tile, left: ColumnRange, right: ColumnRange, adapter0: _Adapter, adapter1: _Adapter,
    chunks: tl.tensor, end: tl.tensor, STRIDE: tl.constexpr, COLUMNS: tl.constexpr, TAIL: tl.constexpr,
    tail_args: tl.tuple, CONFIG: tl.constexpr, HIGH_RANK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A loop that the compiler can pipeline, unless HIGH_RANK puts another inside it."""
    dtype: tl.constexpr = ptrs.bias.dtype.element_ty
    inverse_rms = _wait_for_gemm(ptrs, tile, CONFIG, PDL)
    shrunk0 = _load_shrunk(ptrs, tile, left.section, adapter0.rank, 0, CONFIG).to(dtype)
    shrunk1 = _load_shrunk(ptrs, tile, right.section, adapter1.rank, 0, CONFIG).to(dtype)
    c = tl.arange(0, tl.constexpr(CONFIG.block_n))
    for index in tl.range(0, chunks, num_stages=1 if HIGH_RANK else 2):
        n0, n1 = left.start + index * STRIDE + c, right.start + index * STRIDE + c
        mask0, mask1 = (c < COLUMNS) & (n0 < end), (c < COLUMNS) & (n1 < end)
        y0 = _load_gemm_output(ptrs, tile, left.offset + n0, mask0, CONFIG)
        weights0 = _load_weights(adapter0, n0, mask0, dtype, CONFIG)
        chunk0 = _expand(
            y0, shrunk0, inverse_rms, weights0, ptrs, tile, left, adapter0, n0, mask0, CONFIG, HIGH_RANK, PDL
        )
        y1 = _load_gemm_output(ptrs, tile, right.offset + n1, mask1, CONFIG)
        weights1 = _load_weights(adapter1, n1, mask1, dtype, CONFIG)
        chunk1 = _expand(
            y1, shrunk1, inverse_rms, weights1, ptrs, tile, right, adapter1, n1, mask1, CONFIG, HIGH_RANK, PDL
        )
        TAIL(tail_args, index, chunk0, chunk1)


@triton.jit
def _one_chunk(
    ptrs: Pointers, tile: Tile, left: ColumnRange, right: ColumnRange, adapter0: _Adapter, adapter1: _Adapter,
    end: tl.tensor, COLUMNS: tl.constexpr, TAIL: tl.constexpr, tail_args: tl.tuple, CONFIG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The adapter's weights are in registers before the GEMM ends, and one round of loads brings the rest."""
    dtype: tl.constexpr = ptrs.bias.dtype.element_ty
    c = tl.arange(0, tl.constexpr(CONFIG.block_n))
    n0, n1 = left.start + c, right.start + c
    mask0, mask1 = (c < COLUMNS) & (n0 < end), (c < COLUMNS) & (n1 < end)
    weights0 = _load_weights(adapter0, n0, mask0, dtype, CONFIG)
    weights1 = _load_weights(adapter1, n1, mask1, dtype, CONFIG)
    inverse_rms = _wait_for_gemm(ptrs, tile, CONFIG, PDL)
    shrunk0 = _load_shrunk(ptrs, tile, left.section, adapter0.rank, 0, CONFIG)
    shrunk1 = _load_shrunk(ptrs, tile, right.section, adapter1.rank, 0, CONFIG)
    y0 = _load_gemm_output(ptrs, tile, left.offset + n0, mask0, CONFIG)
    y1 = _load_gemm_output(ptrs, tile, right.offset + n1, mask1, CONFIG)
    y0, shrunk0, y1, shrunk1 = opaque(y0, PDL), opaque(shrunk0, PDL), opaque(y1, PDL), opaque(shrunk1, PDL)
    chunk0 = _expand(
        y0, shrunk0, inverse_rms, weights0, ptrs, tile, left, adapter0, n0, mask0, CONFIG, CONFIG.general, PDL
    )
    chunk1 = _expand(
        y1, shrunk1, inverse_rms, weights1, ptrs, tile, right, adapter1, n1, mask1, CONFIG, CONFIG.general, PDL
    )
    TAIL(tail_args, 0, chunk0, chunk1)


@triton.jit
def run_epilogue(
    ptrs: Pointers, table_ptr: tl.tensor, module: tl.tensor, tile: Tile, left: ColumnRange, right: ColumnRange,
    chunks: tl.tensor, end: tl.tensor, STRIDE: tl.constexpr, COLUMNS: tl.constexpr, TAIL: tl.constexpr,
    tail_args: tl.tuple, CONFIG: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Call TAIL(tail_args, index, left chunk, right chunk) `chunks` times.

    A range's chunks lie STRIDE apart, have COLUMNS columns and stop at column `end` of their section.
    """
    adapter0 = _load_adapter(table_ptr, tile.adapter_slot, module + left.section, CONFIG)
    adapter1 = _load_adapter(table_ptr, tile.adapter_slot, module + right.section, CONFIG)
    if CONFIG.one_chunk:
        _one_chunk(ptrs, tile, left, right, adapter0, adapter1, end, COLUMNS, TAIL, tail_args, CONFIG, PDL)
    elif CONFIG.general and tl.maximum(adapter0.rank, adapter1.rank) > CONFIG.rank_block:
        _many_chunks(
            ptrs, tile, left, right, adapter0, adapter1, chunks, end, STRIDE, COLUMNS, TAIL, tail_args, CONFIG,
            HIGH_RANK=True, PDL=PDL,
        )  # fmt: skip
    else:
        _many_chunks(
            ptrs, tile, left, right, adapter0, adapter1, chunks, end, STRIDE, COLUMNS, TAIL, tail_args, CONFIG,
            HIGH_RANK=False, PDL=PDL,
        )  # fmt: skip
