"""The W4A8 GEMM on tensor cores. It widens four weights at a time, in registers, with a few 32-bit instructions."""

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Tensors
from tp_plugins.gemm.tiling import Tiling
from tp_plugins.quantize.kernels import GROUP
from tp_plugins.quantize.tiles import start, store

OPERANDS = "x", "act_scales", "act_sums", "weight", "s1_scales", "s1_szeros", "groups"
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # the interpreter has no assembler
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
    """Bytes and their group entries, or None -> the int8 weights of one half of each group."""
    if INTERPRETED:
        codes = (packed.to(tl.int32) >> SHIFT) & 15
        weights = (codes if entry is None else codes * (entry & 255) + (entry >> 8)).to(tl.int8)
    elif entry is None:
        weights = tl.inline_asm_elementwise(_shifted(_NIBBLES, SHIFT), "=r,r", [packed], tl.int8, True, 4)
    else:
        operands = [packed, entry & 255, ((entry >> 8) + 128) * 0x01010101]
        weights = tl.inline_asm_elementwise(_shifted(_SCALED, SHIFT), _TEN, operands, tl.int8, True, 4)
    return weights


@triton.jit
def _entries(groups: tl.tensor, n: tl.tensor, step: tl.tensor, GROUPS: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """[channels, COUNT], the entries of a step's groups."""
    group = step * COUNT + tl.arange(0, COUNT)[None, :]
    return tl.load(groups + n[:, None] * GROUPS + group, group < GROUPS, 0)


@triton.jit(do_not_specialize=["tokens"])
def _qserve_gemm(
    x: tl.tensor, act_scales: tl.tensor, act_sums: tl.tensor, weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    groups: tl.tensor, y: tl.tensor, flags: tl.tensor, tokens: tl.int32,
    N: tl.constexpr, K: tl.constexpr, SPLITS: tl.constexpr, SPAN: tl.constexpr,
    BT: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """x [tokens, K] and weight [N, K / 2] -> y [tokens, SPLITS, N], on int8 tensor cores. BK is whole groups.

    The weight is the operand that the tensor core takes from registers, so it never returns to shared memory. For
    that, the groups need an axis of their own while they are widened. Joining the halves then only renames registers.
    Triton's pipeline leaves out the entries, which are too small, so they are loaded a step ahead.
    """
    COUNT: tl.constexpr = BK // GROUP
    n, t = start(weight, flags, tokens, N, K // 2, SPAN // 2, BT, BN, PDL)
    first, live, j, k = tl.program_id(1) * SPAN, t < tokens, tl.arange(0, BK // 2)[None, :], tl.arange(0, BK)[:, None]
    rows, x_rows = weight + (n % N).to(tl.int64)[:, None] * (K // 2), x + t.to(tl.int64)[None, :] * K
    scale = tl.load(scales + n % N)
    total = tl.zeros((BN, BT), tl.int32)
    if groups is not None:
        coming = _entries(groups, n % N, first // BK, K // GROUP, COUNT)
    for step in range(first // BK, tl.cdiv(tl.minimum(first + SPAN, K), BK)):
        if K % BK == 0:
            packed, v = tl.load(rows + step * (BK // 2) + j), tl.load(x_rows + step * BK + k, live[None, :], 0)
        else:
            packed = tl.load(rows + step * (BK // 2) + j, j < (K - step * BK) // 2, 0)
            v = tl.load(x_rows + step * BK + k, live[None, :] & (k < K - step * BK), 0)
        entries = None
        if groups is not None:
            entries, coming = coming.to(tl.int32)[:, :, None], _entries(groups, n % N, step + 1, K // GROUP, COUNT)
        packed = packed.reshape(BN, COUNT, GROUP // 2)
        w = tl.join(_widen(packed, entries, 0), _widen(packed, entries, 4)).permute(0, 1, 3, 2).reshape(BN, BK)
        total = tl.dot(w, v, total, out_dtype=tl.int32)
    result = total.to(tl.float32) * scale[:, None] * tl.load(act_scales + t, live, 0.0)[None, :]
    if zeros is not None:
        zero = tl.where(first == 0, tl.load(zeros + n % N), 0.0)
        result -= zero[:, None] * tl.load(act_sums + t, live, 0.0)[None, :]
    store(y, result, n, t, tokens, N, SPLITS)


def qserve_gemm(batch: ForwardBatch, inputs: Tensors, y: Tensor, tiling: Tiling) -> None:
    (tokens, depth), width = inputs["x"].shape, len(inputs["weight"])
    batch.launcher(
        _qserve_gemm, tiling.grid(tokens, width), *map(inputs.get, OPERANDS), y, batch.flags, tokens,
        **tiling.constants(width, depth),
    )  # fmt: skip
