"""The W4A8 product on tensor cores. It widens four weights at a time, in registers, with a few 32-bit instructions."""

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import Batch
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
    """Bytes [rows, 64] and each row's group entry, or None -> the int8 weights of one half of the group."""
    if INTERPRETED:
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


def qserve_gemm(batch: Batch, inputs: Tensors, y: Tensor, tiling: Tiling) -> None:
    (tokens, depth), width = inputs["x"].shape, len(inputs["weight"])
    batch.launcher(
        _qserve_gemm, tiling.grid(tokens, width), *map(inputs.get, OPERANDS), y, batch.flags, tokens,
        **tiling.constants(width, depth),
    )  # fmt: skip
