"""The W4A16 GEMV, for so few tokens that dequantising the weights would take as long as reading them.

It leaves the codes as integers, and turns each piece of 32 inputs into int16 with a power of two as their scale. That
is exact to 2^-15 of the piece's largest value, which is finer than rounding a weight to 16 bits.
"""

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.gemm.prefetch import BLOCKS, RUN_BYTES, prefetch_and_wait
from tp_plugins.lora.kernels import FusedShrink, shrink_piece
from tp_plugins.primitives import INTERPRETED
from tp_plugins.w4a16_gemm import tiling
from tp_plugins.w4a16_gemm.kernels import prefetch_groups

_ROUNDER = tl.constexpr(float(3 << 22))  # adding it leaves a float's nearest integer in the low bits


@triton.jit
def _dot2(pair: tl.tensor, codes: tl.tensor, total: tl.tensor, HIGH: tl.constexpr) -> tl.tensor:
    """total plus the dot product of two int16 with the low or the HIGH two bytes of `codes`."""
    if INTERPRETED:
        codes = codes >> 16 * HIGH
        total += (pair << 16 >> 16) * (codes & 255) + (pair >> 16) * (codes >> 8 & 255)
    else:
        ASSEMBLY: tl.constexpr = "dp2a.hi.s32.u32 $0, $1, $2, $3;" if HIGH else "dp2a.lo.s32.u32 $0, $1, $2, $3;"
        total = tl.inline_asm_elementwise(ASSEMBLY, "=r,r,r,r", [pair, codes, total], tl.int32, True, 1)
    return total


@triton.jit
def _widen(words: tl.tensor, HIGH: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """One half of each word as float32."""
    if DTYPE.is_bf16():
        values = (words & -0x10000 if HIGH else words << 16).to(tl.float32, bitcast=True)
    else:
        values = (words >> 16 * HIGH).to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32)
    return values


@triton.jit
def _round_pair(low: tl.tensor, high: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """Two values times `factor`, as the int16 halves of a word."""
    low, high = low * factor + _ROUNDER, high * factor + _ROUNDER
    return low.to(tl.int32, bitcast=True) & 0xFFFF | high.to(tl.int32, bitcast=True) << 16


@triton.jit
def _load_inputs(x_ptr: tl.tensor, piece: tl.tensor, PIECES: tl.constexpr) -> tl.tuple:
    """A token's pieces as integers: their pairs, minus their sums, and their scales.

    The pairs are four tensors with the words' last axis. Each has the two int16 for two of a word's codes.
    """
    at = x_ptr.to(tl.pointer_type(tl.int32)) + piece[:, :, :, None] * 16 + tl.arange(0, 4)
    values, top = (), tl.zeros(at.shape, tl.float32)
    for nibble in tl.static_range(4):
        words = tl.load(at + 4 * nibble, piece[:, :, :, None] < PIECES, 0)
        for half in tl.static_range(2):
            value = _widen(words, half, x_ptr.dtype.element_ty)
            top = tl.maximum(top, tl.abs(value), tl.PropagateNan.ALL)
            values += (value,)  # type: ignore[assignment]
    # As integers, NaN is the largest. With it or infinity the scale is infinite, and so the result is not finite.
    exponent = tl.maximum(tl.max(top.to(tl.int32, bitcast=True), 3) & 0x7F800000, 32 << 23)
    factor = ((134 << 23) - exponent + (134 << 23)).to(tl.float32, bitcast=True)[:, :, :, None]  # 1 / the scale
    pairs, total = (), tl.zeros(at.shape, tl.int32)
    for index in tl.static_range(4):
        pair = _round_pair(values[index], values[index + 4], factor)
        total = _dot2(pair, tl.full(at.shape, 0x0101, tl.int32), total, 0)
        pairs += (pair,)  # type: ignore[assignment]
    return pairs, -tl.sum(total, 3), exponent.to(tl.float32, bitcast=True) * 2.0**-14


@triton.jit
def _clamp(index: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    return index if SIZE % BLOCK == 0 else tl.minimum(index, SIZE - 1)


@triton.jit
def _load_weights(
    weight_ptr: tl.tensor, groups_ptr: tl.tensor, row: tl.tensor, split: tl.tensor, N: tl.constexpr, K: tl.constexpr,
    GROUP: tl.constexpr, BN: tl.constexpr, BP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Words [BP / 32, BN, 32, 4], and the group entry of each piece. Past an end, the last row or piece stands in.

    Triton lays lanes along a load's contiguous axis, and warps along the other. The hints put each entry in the
    thread that has its piece.
    """
    line = tl.arange(0, BP // 32 * BN)[:, None]
    n, first = _clamp(row.to(tl.int64) + line % BN, N, BN), (split * BP + line // BN * 32).to(tl.int64)
    word = tl.arange(0, 128)[None, :]
    if K // 32 % BP == 0:
        at = first * 4 + word
    else:
        at = tl.max_contiguous(tl.multiple_of(_clamp(first + word // 4, K // 32, BP) * 4 + word % 4, (1, 4)), (1, 4))
    words = tl.load(weight_ptr + n * (K // 8) + at, eviction_policy="evict_first")
    at = n * (K // GROUP) + (_clamp(first + tl.arange(0, 32)[None, :], K // 32, BP) >> GROUP // 64)
    entries = tl.load(groups_ptr + tl.max_contiguous(tl.multiple_of(at, (1, 1)), (1, 32)))
    return words.reshape(BP // 32, BN, 32, 4), entries.reshape(BP // 32, BN, 32)


@triton.jit
def _multiply(inputs: tl.tuple, words: tl.tensor, entries: tl.tensor) -> tl.tensor:
    """[rows, lanes], each thread's part of one token's dot products."""
    pairs, sums, scales = inputs
    even, odd = words & 0x0F0F0F0F, (words >> 4) & 0x0F0F0F0F
    total = _dot2(pairs[1], even, _dot2(pairs[0], even, tl.zeros_like(words), 0), 1)
    total = tl.sum(_dot2(pairs[3], odd, _dot2(pairs[2], odd, total, 0), 1), 3) + (entries & 15) * sums
    return tl.sum(total.to(tl.float32) * (entries & -16).to(tl.float32, bitcast=True) * scales, 0)


@triton.jit
def _multiply_rows(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, groups_ptr: tl.tensor, y_ptr: tl.tensor, flags_ptr: tl.tensor,
    TOKENS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, SPLITS: tl.constexpr,
    BN: tl.constexpr, BP: tl.constexpr, GRID: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """x [TOKENS, K] and weight [N, K / 8] -> y [TOKENS, SPLITS, N].

    A split is BP pieces of the input, which each warp keeps in registers. The warps share out BN rows at a time, and
    load the first before the input exists. The GRID is one wave of thread blocks that loop over the rows, so that the
    next kernels start beside it.
    """
    STRIDE: tl.constexpr = GRID // SPLITS * BN
    split, first = tl.program_id(0) % SPLITS, tl.program_id(0) // SPLITS * BN
    piece = split * BP + 32 * tl.arange(0, BP // 32)[:, None, None] + tl.arange(0, 32)
    words, entries = _load_weights(weight_ptr, groups_ptr, first, split, N, K, GROUP, BN, BP)
    prefetch_groups(groups_ptr, N * (K // GROUP), tl.program_id(0), GRID, PDL)
    RUNS: tl.constexpr = max(N - STRIDE, 0) * (K // 2) // (BLOCKS * RUN_BYTES)
    run = weight_ptr + STRIDE * (K // 8) + tl.program_id(0) * (RUN_BYTES // 4)
    prefetch_and_wait(flags_ptr, run, RUNS, RUN_BYTES, BLOCKS * RUN_BYTES, PDL)
    inputs = ()
    for t in tl.static_range(TOKENS):
        inputs += (_load_inputs(x_ptr + t * K, piece, K // 32),)  # type: ignore[assignment]
    for row in range(first, N, STRIDE):
        parts = ()
        for t in tl.static_range(TOKENS):
            parts += (_multiply(inputs[t], words, entries),)  # type: ignore[assignment]
        if row + STRIDE < N:
            words, entries = _load_weights(weight_ptr, groups_ptr, row + STRIDE, split, N, K, GROUP, BN, BP)
        for t in tl.static_range(TOKENS):
            tl.store(y_ptr + (t * SPLITS + split) * N + _clamp(row + tl.arange(0, BN), N, BN), tl.sum(parts[t], 1))


@triton.jit(do_not_specialize=["module"])
def _w4a16_gemv(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, groups_ptr: tl.tensor, y_ptr: tl.tensor, flags_ptr: tl.tensor,
    lora_x_ptr: tl.tensor, shrunk_ptr: tl.tensor, adapter_slots_ptr: tl.tensor, table_ptr: tl.tensor, module: tl.int32,
    SHRINK: tl.constexpr, TOKENS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr,
    SPLITS: tl.constexpr, BN: tl.constexpr, BP: tl.constexpr, GRID: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Thread blocks past the GRID do the LoRA shrink."""
    if shrunk_ptr is not None and tl.program_id(0) >= GRID:
        shrink_piece(tl.program_id(0) - GRID, lora_x_ptr, shrunk_ptr, adapter_slots_ptr, table_ptr, module, SHRINK, PDL)
    else:
        _multiply_rows(x_ptr, weight_ptr, groups_ptr, y_ptr, flags_ptr, TOKENS, N, K, GROUP, SPLITS, BN, BP, GRID, PDL)


def gemv(
    batch: ForwardBatch, x: Tensor, weight: Tensor, groups: Tensor, y: Tensor, shrink: FusedShrink | None = None
) -> None:
    (tokens, depth), width = x.shape, len(weight)
    tile = tiling.vector_tiling(tokens, width, depth)
    splits = tile.splits(depth)
    rounds = triton.cdiv(width, tile.rows * max(1, tile.resident * batch.launcher.multiprocessors // splits))
    grid = triton.cdiv(width, tile.rows * rounds) * splits
    extra, arguments = (shrink.blocks, shrink.arguments) if shrink else (0, (None, None, None, None, 0, None))
    batch.launcher(
        _w4a16_gemv, (grid + extra,), x, weight, groups, y, batch.flags, *arguments, TOKENS=tokens, N=width, K=depth,
        GROUP=depth // groups.shape[1], SPLITS=splits, BN=tile.rows, BP=tile.pieces, GRID=grid,
        num_warps=tile.warps, num_stages=1, maxnreg=tile.registers,
    )  # fmt: skip
