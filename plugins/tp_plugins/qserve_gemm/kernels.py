"""W4A8 products. Both kernels widen four weights at a time, in registers, with a few 32-bit instructions."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import Batch
from tp_plugins.contract import Tensors
from tp_plugins.gemm.tiling import Tiling
from tp_plugins.gemm.waiting import BLOCKS, RUN_BYTES, await_input
from tp_plugins.quantize.kernels import GROUP
from tp_plugins.quantize.tiles import start, store

_REGISTERS = 48 << 10  # of a multiprocessor's 64K, which leaves room for the shrink
_REACH = tl.constexpr(48 << 20)  # into a weight; what lies further would leave L2 again before its turn
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # the interpreter has no assembler
_NIBBLES = tl.constexpr("shr.u32 $0, $1, {0}; and.b32 $0, $0, 0x0f0f0f0f;")
# With 128 added, the four sums stay within their bytes; flipping the top bits takes it off again.
_SCALED = tl.constexpr(
    "{{ .reg .b32 t; shr.u32 t, $1, {0}; and.b32 t, t, 0x0f0f0f0f;"
    "mad.lo.u32 t, t, $2, $6; xor.b32 $0, t, 0x80808080; }}"
)
_TEN = tl.constexpr("=r" + ",r" * 9)  # the result, the bytes, and four copies each of the step and the floor


@triton.constexpr_function
def _shifted(assembly: str, shift: int) -> str:
    return assembly.format(shift)


@triton.jit
def _widen(packed: tl.tensor, entry: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """Bytes [rows, 64] and each row's group entry, or None -> the int8 weights of one half of the group."""
    if _INTERPRETED:
        codes = (packed.to(tl.int32) >> SHIFT) & 15
        weights = (codes if entry is None else codes * (entry & 255) + (entry >> 8)).to(tl.int8)
    elif entry is None:
        weights = tl.inline_asm_elementwise(_shifted(_NIBBLES, SHIFT), "=r,r", [packed], tl.int8, True, 4)
    else:
        operands = [packed, entry & 255, ((entry >> 8) + 128) * 0x01010101]
        weights = tl.inline_asm_elementwise(_shifted(_SCALED, SHIFT), _TEN, operands, tl.int8, True, 4)
    return weights


@triton.jit(do_not_specialize=["tokens"])
def _qserve_gemm(
    x: tl.tensor, act_scales: tl.tensor, act_sums: tl.tensor, weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    groups: tl.tensor, y: tl.tensor, flags: tl.tensor, tokens: tl.int32,
    N: tl.constexpr, K: tl.constexpr, SPLITS: tl.constexpr, SPAN: tl.constexpr,
    BT: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """x [tokens, K] and weight [N, K / 2] -> y [tokens, SPLITS, N], a group at a time on int8 tensor cores.

    The weight is the operand that the tensor core takes from registers, so it never returns to shared memory.
    """
    tl.static_assert(BK == GROUP)
    n, t = start(weight, flags, tokens, N, K // 2, SPAN // 2, BT, BN, PDL)
    first, live, j = tl.program_id(1) * SPAN, t < tokens, tl.arange(0, GROUP // 2)
    rows, x_rows = weight + (n % N).to(tl.int64)[:, None] * (K // 2), x + t.to(tl.int64)[None, :] * K + j[:, None]
    scale = tl.load(scales + n % N)
    total = tl.zeros((BN, BT), tl.int32)
    for group in range(first // GROUP, tl.minimum(first + SPAN, K) // GROUP):
        packed = tl.load(rows + group * (GROUP // 2) + j[None, :])
        entry = None if groups is None else tl.load(groups + (n % N)[:, None] * (K // GROUP) + group).to(tl.int32)
        low, high = _widen(packed, entry, 0), _widen(packed, entry, 4)
        total = tl.dot(low, tl.load(x_rows + group * GROUP, live[None, :], 0), total, out_dtype=tl.int32)
        total = tl.dot(high, tl.load(x_rows + group * GROUP + GROUP // 2, live[None, :], 0), total, out_dtype=tl.int32)
    result = total.to(tl.float32) * scale[:, None] * tl.load(act_scales + t, live, 0.0)[None, :]
    if zeros is not None:
        zero = tl.where(first == 0, tl.load(zeros + n % N), 0.0)
        result -= zero[:, None] * tl.load(act_sums + t, live, 0.0)[None, :]
    store(y, result, n, t, tokens, N, SPLITS)


def _operands(inputs: Tensors) -> tuple[Tensor | None, ...]:
    return tuple(map(inputs.get, ("x", "act_scales", "act_sums", "weight", "s1_scales", "s1_szeros", "groups")))


def qserve_gemm(batch: Batch, inputs: Tensors, y: Tensor, tiling: Tiling) -> None:
    (tokens, depth), width = inputs["x"].shape, len(inputs["weight"])
    batch.launcher(
        _qserve_gemm, tiling.grid(tokens, width), *_operands(inputs), y, batch.flags, tokens,
        **tiling.constants(width, depth),
    )  # fmt: skip


@triton.jit
def _dot4(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total plus the dot product of the four signed bytes of each pair of words."""
    if _INTERPRETED:
        for shift in tl.static_range(0, 32, 8):
            total += (a << shift >> 24) * (b << shift >> 24)
    else:
        total = tl.inline_asm_elementwise("dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, total], tl.int32, True, 1)
    return total


@triton.jit
def _load_pieces(
    weight: tl.tensor, groups: tl.tensor, n: tl.tensor, piece: tl.tensor, N: tl.constexpr, PIECES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Words [pieces, rows, 4], and the group entry of each piece [pieces, rows]."""
    inside = (piece[:, None] < PIECES) & (n[None, :] < N)
    at = weight + (n[None, :, None] * PIECES + piece[:, None, None]) * 4 + tl.arange(0, 4)[None, None, :]
    words = tl.load(at, inside[:, :, None], 0, eviction_policy="evict_first")
    if groups is not None:
        entry = tl.load(groups + n[None, :] * (PIECES // 4) + piece[:, None] // 4, inside, 0)
    else:
        entry = tl.zeros(inside.shape, tl.int16)
    return words, entry


@triton.jit
def _multiply_pieces(
    x: tl.tensor, words: tl.tensor, entry: tl.tensor, piece: tl.tensor, PIECES: tl.constexpr, GROUPED: tl.constexpr
) -> tl.tensor:
    """One token's int32 product with each piece [pieces, rows]."""
    at = x + (piece // 4 * 32 + piece % 4 * 4)[:, None, None] + tl.arange(0, 4)[None, None, :]
    first, second = tl.load(at, piece[:, None, None] < PIECES, 0), tl.load(at + 16, piece[:, None, None] < PIECES, 0)
    low = _dot4(words & 0x0F0F0F0F, first, tl.zeros_like(words))
    total = tl.sum(_dot4((words >> 4) & 0x0F0F0F0F, second, low), 2)
    if GROUPED:
        ones = tl.full(first.shape, 0x01010101, tl.int32)
        inputs = tl.sum(_dot4(ones, second, _dot4(ones, first, tl.zeros_like(first))), 2)
        total = total * (entry.to(tl.int32) & 255) + (entry.to(tl.int32) >> 8) * inputs
    return total


@triton.jit
def _qserve_gemv(
    x: tl.tensor, act_scales: tl.tensor, act_sums: tl.tensor, weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    groups: tl.tensor, y: tl.tensor, flags: tl.tensor,
    TOKENS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BN: tl.constexpr, BP: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """x [TOKENS, K] and weight [N, K / 2], both as 32-bit words, -> y [TOKENS, N], with dp4a.

    A thread takes a piece of 32 weights from each of BN rows, and loads its first pieces before the input exists.
    The grid is one wave of blocks that loop over the rows, so that the LoRA shrink starts beside it.
    """
    PIECES: tl.constexpr = K // 32
    r, p, stride = tl.arange(0, BN), tl.arange(0, BP), tl.num_programs(0) * BN
    words, entry = _load_pieces(weight, groups, tl.program_id(0) * BN + r, p, N, PIECES)
    SHARE: tl.constexpr = min(N * K // 2, _REACH) // (BLOCKS * RUN_BYTES)
    await_input(flags, weight + tl.program_id(0) * (SHARE * RUN_BYTES // 4), SHARE, RUN_BYTES, RUN_BYTES, PDL)
    token_scales, token_sums = (), ()
    for t in tl.static_range(TOKENS):
        token_scales += (tl.load(act_scales + t),)  # type: ignore[assignment]
        token_sums += (tl.load(act_sums + t),)  # type: ignore[assignment]
    for row in range(tl.program_id(0) * BN, N, stride):
        n = row + r
        scale = tl.load(scales + n, n < N, 0.0)
        if zeros is not None:
            zero = tl.load(zeros + n, n < N, 0.0)
        totals = (tl.zeros((BP, BN), tl.int32),) * TOKENS
        for first in tl.range(0, PIECES, BP, loop_unroll_factor=2):
            last = first + BP >= PIECES
            next_rows, next_pieces = n + tl.where(last, stride, 0), tl.where(last, 0, first + BP) + p
            coming = _load_pieces(weight, groups, next_rows, next_pieces, N, PIECES)
            updated = ()
            for t in tl.static_range(TOKENS):
                part = _multiply_pieces(x + t * (K // 4), words, entry, first + p, PIECES, groups is not None)
                updated += (totals[t] + part,)  # type: ignore[assignment]
            totals = updated
            words, entry = coming
        for t in tl.static_range(TOKENS):
            result = tl.sum(totals[t], 0).to(tl.float32) * scale * token_scales[t]
            if zeros is not None:
                result -= zero * token_sums[t]
            tl.store(y + t * N + n, result, n < N)


def qserve_gemv(batch: Batch, inputs: Tensors, y: Tensor) -> None:
    (tokens, depth), width = inputs["x"].shape, len(inputs["weight"])
    words = {**inputs, "x": inputs["x"].view(torch.int32), "weight": inputs["weight"].view(torch.int32)}
    rows, threads, resident = 4, 64, 8 if tokens == 1 else 4  # `resident` blocks share a multiprocessor
    rounds = triton.cdiv(width, rows * resident * batch.launcher.multiprocessors)
    batch.launcher(
        _qserve_gemv, (triton.cdiv(width, rows * rounds),), *_operands(words), y, batch.flags,
        TOKENS=tokens, N=width, K=depth, BN=rows, BP=threads, num_warps=threads // 32, num_stages=1,
        maxnreg=_REGISTERS // (threads * resident),
    )  # fmt: skip
