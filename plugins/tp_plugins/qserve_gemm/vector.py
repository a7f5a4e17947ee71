"""The W4A8 GEMV: a few tokens, without tensor cores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Tensors
from tp_plugins.gemm.prefetch import BLOCKS, RUN_BYTES, prefetch_and_wait
from tp_plugins.lora.kernels import FusedShrink, shrink_piece
from tp_plugins.primitives import INTERPRETED
from tp_plugins.qserve_gemm.kernels import OPERANDS

_REGISTERS = 56 << 10  # of an SM's 64K, which leaves room for the kernels that follow
_PREFETCH_BYTES = tl.constexpr(48 << 20)  # of a weight; what lies further would be evicted from L2 before its turn


@triton.jit
def _dot4(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total plus the dot product of the four signed bytes of each pair of words."""
    if INTERPRETED:
        for shift in tl.static_range(0, 32, 8):
            total += (a << shift >> 24) * (b << shift >> 24)
    else:
        total = tl.inline_asm_elementwise("dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, total], tl.int32, True, 1)
    return total


@triton.jit
def _load_pieces(
    weight_ptr: tl.tensor, groups_ptr: tl.tensor, n: tl.tensor, piece: tl.tensor, N: tl.constexpr, PIECES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Words [pieces, rows, 4], and the group entry of each piece [pieces, rows]."""
    mask = (piece[:, None] < PIECES) & (n[None, :] < N)
    at = weight_ptr + (n[None, :, None] * PIECES + piece[:, None, None]) * 4 + tl.arange(0, 4)[None, None, :]
    words = tl.load(at, mask[:, :, None], 0, eviction_policy="evict_first")
    if groups_ptr is not None:
        entry = tl.load(groups_ptr + n[None, :] * (PIECES // 4) + piece[:, None] // 4, mask, 0)
    else:
        entry = tl.zeros(mask.shape, tl.int16)
    return words, entry


@triton.jit
def _multiply_pieces(
    x_ptr: tl.tensor, words: tl.tensor, entry: tl.tensor, piece: tl.tensor, PIECES: tl.constexpr, GROUPED: tl.constexpr
) -> tl.tensor:
    """One token's int32 dot product with each piece [pieces, rows]."""
    at = x_ptr + (piece // 4 * 32 + piece % 4 * 4)[:, None, None] + tl.arange(0, 4)[None, None, :]
    first, second = tl.load(at, piece[:, None, None] < PIECES, 0), tl.load(at + 16, piece[:, None, None] < PIECES, 0)
    low = _dot4(words & 0x0F0F0F0F, first, tl.zeros_like(words))
    total = tl.sum(_dot4((words >> 4) & 0x0F0F0F0F, second, low), 2)
    if GROUPED:
        ones = tl.full(first.shape, 0x01010101, tl.int32)
        inputs = tl.sum(_dot4(ones, second, _dot4(ones, first, tl.zeros_like(first))), 2)
        total = total * (entry.to(tl.int32) & 255) + (entry.to(tl.int32) >> 8) * inputs
    return total


@triton.jit
def _multiply_rows(
    x_ptr: tl.tensor, act_scales_ptr: tl.tensor, act_sums_ptr: tl.tensor, weight_ptr: tl.tensor, scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor, groups_ptr: tl.tensor, y_ptr: tl.tensor, flags_ptr: tl.tensor, TOKENS: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, BN: tl.constexpr, BP: tl.constexpr, GRID: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """x [TOKENS, K] and weight [N, K / 2], both as 32-bit words, -> y [TOKENS, N], with dp4a.

    A thread takes a piece of 32 weights from each of BN rows, and loads its first pieces before the input exists.
    The GRID is one wave of thread blocks that loop over the rows, so that the next kernels start beside it.
    """
    PIECES: tl.constexpr = K // 32
    r, p, stride = tl.arange(0, BN), tl.arange(0, BP), GRID * BN
    words, entry = _load_pieces(weight_ptr, groups_ptr, tl.program_id(0) * BN + r, p, N, PIECES)
    SHARE: tl.constexpr = min(N * K // 2, _PREFETCH_BYTES) // (BLOCKS * RUN_BYTES)
    prefetch_and_wait(
        flags_ptr, weight_ptr + tl.program_id(0) * (SHARE * RUN_BYTES // 4), SHARE, RUN_BYTES, RUN_BYTES, PDL
    )
    token_scales, token_sums = (), ()
    for t in tl.static_range(TOKENS):
        token_scales += (tl.load(act_scales_ptr + t),)  # type: ignore[assignment]
        token_sums += (tl.load(act_sums_ptr + t),)  # type: ignore[assignment]
    for row in range(tl.program_id(0) * BN, N, stride):
        n = row + r
        scale = tl.load(scales_ptr + n, n < N, 0.0)
        if zeros_ptr is not None:
            zero = tl.load(zeros_ptr + n, n < N, 0.0)
        totals = (tl.zeros((BP, BN), tl.int32),) * TOKENS
        for first in tl.range(0, PIECES, BP, loop_unroll_factor=2):
            last = first + BP >= PIECES
            next_rows, next_pieces = n + tl.where(last, stride, 0), tl.where(last, 0, first + BP) + p
            prefetched = _load_pieces(weight_ptr, groups_ptr, next_rows, next_pieces, N, PIECES)
            updated = ()
            for t in tl.static_range(TOKENS):
                part = _multiply_pieces(x_ptr + t * (K // 4), words, entry, first + p, PIECES, groups_ptr is not None)
                updated += (totals[t] + part,)  # type: ignore[assignment]
            totals = updated
            words, entry = prefetched
        for t in tl.static_range(TOKENS):
            result = tl.sum(totals[t], 0).to(tl.float32) * scale * token_scales[t]
            if zeros_ptr is not None:
                result -= zero * token_sums[t]
            tl.store(y_ptr + t * N + n, result, n < N)


@triton.jit(do_not_specialize=["module"])
def _qserve_gemv(
    x_ptr: tl.tensor, act_scales_ptr: tl.tensor, act_sums_ptr: tl.tensor, weight_ptr: tl.tensor, scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor, groups_ptr: tl.tensor, y_ptr: tl.tensor, flags_ptr: tl.tensor, lora_x_ptr: tl.tensor,
    shrunk_ptr: tl.tensor, adapter_slots_ptr: tl.tensor, table_ptr: tl.tensor, module: tl.int32, SHRINK: tl.constexpr,
    TOKENS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BN: tl.constexpr, BP: tl.constexpr, GRID: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Thread blocks past the GRID do the LoRA shrink."""
    if shrunk_ptr is not None and tl.program_id(0) >= GRID:
        shrink_piece(tl.program_id(0) - GRID, lora_x_ptr, shrunk_ptr, adapter_slots_ptr, table_ptr, module, SHRINK, PDL)
    else:
        _multiply_rows(
            x_ptr, act_scales_ptr, act_sums_ptr, weight_ptr, scales_ptr, zeros_ptr, groups_ptr, y_ptr, flags_ptr,
            TOKENS, N, K, BN, BP, GRID, PDL,
        )  # fmt: skip


def qserve_gemv(batch: ForwardBatch, inputs: Tensors, y: Tensor, shrink: FusedShrink | None = None) -> None:
    (tokens, depth), width = inputs["x"].shape, len(inputs["weight"])
    words = {**inputs, "x": inputs["x"].view(torch.int32), "weight": inputs["weight"].view(torch.int32)}
    rows, threads, resident = 4, 64, 8 if tokens == 1 else 4  # `resident` thread blocks share an SM
    rounds = triton.cdiv(width, rows * resident * batch.launcher.multiprocessors)
    grid = triton.cdiv(width, rows * rounds)
    extra, arguments = (shrink.blocks, shrink.arguments) if shrink else (0, (None, None, None, None, 0, None))
    batch.launcher(
        _qserve_gemv, (grid + extra,), *map(words.get, OPERANDS), y, batch.flags, *arguments,
        TOKENS=tokens, N=width, K=depth, BN=rows, BP=threads, GRID=grid, num_warps=threads // 32, num_stages=1,
        maxnreg=_REGISTERS // (threads * resident),
    )  # fmt: skip
