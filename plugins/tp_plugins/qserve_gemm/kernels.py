"""The W4A8 GEMM on tensor cores. It unpacks four weights at a time, in registers, with a few 32-bit instructions."""

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Tensors
from tp_plugins.gemm.tiling import Tiling
from tp_plugins.launcher import Launcher
from tp_plugins.primitives import INTERPRETED
from tp_plugins.quantize.kernels import GROUP
from tp_plugins.quantize.tiles import start_tile, store_tile

OPERANDS = "x", "act_scales", "act_sums", "weight", "s1_scales", "s1_szeros", "groups"
_DENSE_BLOCK = 4096
_NIBBLES = tl.constexpr("shr.u32 $0, $1, {0}; and.b32 $0, $0, 0x0f0f0f0f;")
# With 128 added, the four sums stay within their bytes; flipping the top bits takes it off again.
_SCALED = tl.constexpr(
    "{{ .reg .b32 t; shr.u32 t, $1, {0}; and.b32 t, t, 0x0f0f0f0f;"
    "mad.lo.u32 t, t, $2, $6; xor.b32 $0, t, 0x80808080; }}"
)
# The result, the bytes, and four copies each of the step and the floor.
_SCALED_OPERANDS = tl.constexpr("=r" + ",r" * 9)


@triton.constexpr_function
def _shifted(assembly: str, shift: int) -> str:
    return assembly.format(shift)


@triton.jit
def _unpack(packed: tl.tensor, entry: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """Bytes and their group entries, or None -> the int8 weights of one half of each group."""
    if INTERPRETED:
        codes = (packed.to(tl.int32) >> SHIFT) & 15
        weights = (codes if entry is None else codes * (entry & 255) + (entry >> 8)).to(tl.int8)
    elif entry is None:
        weights = tl.inline_asm_elementwise(_shifted(_NIBBLES, SHIFT), "=r,r", [packed], tl.int8, True, 4)
    else:
        operands = [packed, entry & 255, ((entry >> 8) + 128) * 0x01010101]
        weights = tl.inline_asm_elementwise(_shifted(_SCALED, SHIFT), _SCALED_OPERANDS, operands, tl.int8, True, 4)
    return weights


@triton.jit
def _load_groups(
    groups_ptr: tl.tensor, n: tl.tensor, step: tl.tensor, GROUPS: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """[channels, COUNT], the entries of a step's groups."""
    group = step * COUNT + tl.arange(0, COUNT)[None, :]
    return tl.load(groups_ptr + n[:, None] * GROUPS + group, group < GROUPS, 0)


@triton.jit(do_not_specialize=["num_tokens"])
def _qserve_gemm(
    x_ptr: tl.tensor, act_scales_ptr: tl.tensor, act_sums_ptr: tl.tensor, weight_ptr: tl.tensor, scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor, groups_ptr: tl.tensor, y_ptr: tl.tensor, flags_ptr: tl.tensor, num_tokens: tl.int32,
    N: tl.constexpr, K: tl.constexpr, SPLITS: tl.constexpr, SPAN: tl.constexpr, BT: tl.constexpr, BN: tl.constexpr,
    BK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """x [tokens, K] and weight [N, K / 2] -> y [tokens, SPLITS, N], on int8 tensor cores. BK is whole groups.

    The weight is the operand that the tensor core takes from registers, so it never returns to shared memory. For
    that, the groups need an axis of their own while they are unpacked. Joining the halves then only renames registers.
    Triton's pipeline leaves out the groups' small entries, so they are prefetched a step ahead.
    """
    COUNT: tl.constexpr = BK // GROUP
    n, t = start_tile(weight_ptr, flags_ptr, num_tokens, N, K // 2, SPAN // 2, BT, BN, PDL)
    first, t_mask = tl.program_id(1) * SPAN, t < num_tokens
    j, k = tl.arange(0, BK // 2)[None, :], tl.arange(0, BK)[:, None]
    rows, x_rows = weight_ptr + (n % N).to(tl.int64)[:, None] * (K // 2), x_ptr + t.to(tl.int64)[None, :] * K
    scale = tl.load(scales_ptr + n % N)
    acc = tl.zeros((BN, BT), tl.int32)
    if groups_ptr is not None:
        next_entries = _load_groups(groups_ptr, n % N, first // BK, K // GROUP, COUNT)
    for step in range(first // BK, tl.cdiv(tl.minimum(first + SPAN, K), BK)):
        if K % BK == 0:
            packed = tl.load(rows + step * (BK // 2) + j)
            v = tl.load(x_rows + step * BK + k, t_mask[None, :], 0)
        else:
            packed = tl.load(rows + step * (BK // 2) + j, j < (K - step * BK) // 2, 0)
            v = tl.load(x_rows + step * BK + k, t_mask[None, :] & (k < K - step * BK), 0)
        entries = None
        if groups_ptr is not None:
            entries = next_entries.to(tl.int32)[:, :, None]
            next_entries = _load_groups(groups_ptr, n % N, step + 1, K // GROUP, COUNT)
        packed = packed.reshape(BN, COUNT, GROUP // 2)
        w = tl.join(_unpack(packed, entries, 0), _unpack(packed, entries, 4)).permute(0, 1, 3, 2).reshape(BN, BK)
        acc = tl.dot(w, v, acc, out_dtype=tl.int32)
    result = acc.to(tl.float32) * scale[:, None] * tl.load(act_scales_ptr + t, t_mask, 0.0)[None, :]
    if zeros_ptr is not None:
        zero = tl.where(first == 0, tl.load(zeros_ptr + n % N), 0.0)
        result -= zero[:, None] * tl.load(act_sums_ptr + t, t_mask, 0.0)[None, :]
    store_tile(y_ptr, result, n, t, num_tokens, N, SPLITS)


def qserve_gemm(batch: ForwardBatch, inputs: Tensors, y: Tensor, tiling: Tiling) -> None:
    (tokens, depth), width = inputs["x"].shape, len(inputs["weight"])
    batch.launcher(
        _qserve_gemm, tiling.grid(tokens, width), *map(inputs.get, OPERANDS), y, batch.flags, tokens,
        **tiling.constants(width, depth),
    )  # fmt: skip


@triton.jit(do_not_specialize=["start"])
def _qserve_dense_rows(
    weight_ptr: tl.tensor, scales_ptr: tl.tensor, zeros_ptr: tl.tensor, groups_ptr: tl.tensor, dense_ptr: tl.tensor,
    start: tl.int32, K: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Rows of weight [N, K / 2] from `start` -> dense [rows, K]."""
    row, group = tl.program_id(0).to(tl.int64), tl.program_id(1) * (BK // GROUP) + tl.arange(0, BK // GROUP)[:, None]
    n, j, mask = start + row, tl.arange(0, GROUP // 2), group < K // GROUP
    packed, scale = tl.load(weight_ptr + n * (K // 2) + group * (GROUP // 2) + j, mask), tl.load(scales_ptr + n)
    if groups_ptr is not None:
        entry = tl.load(groups_ptr + n * (K // GROUP) + group, mask).to(tl.int32)
        step, floor = (entry & 255) * scale, (entry >> 8) * scale
    else:
        step, floor = scale, -tl.load(zeros_ptr + n)
    at = dense_ptr + row * K + group * GROUP + j
    tl.store(at, (packed & 15) * step + floor, mask)
    tl.store(at + GROUP // 2, (packed >> 4) * step + floor, mask)


def dense_rows(inputs: Tensors, start: int, dense: Tensor) -> None:
    rows, depth = dense.shape
    Launcher()(
        _qserve_dense_rows, (rows, triton.cdiv(depth, _DENSE_BLOCK)), *map(inputs.get, OPERANDS[3:]), dense, start,
        K=depth, BK=_DENSE_BLOCK,
    )  # fmt: skip
