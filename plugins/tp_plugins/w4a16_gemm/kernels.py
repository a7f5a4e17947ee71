"""The W4A16 GEMM on tensor cores. It dequantises two weights at a time, in registers, with four instructions."""

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Tensors, TensorSpec
from tp_plugins.gemm.tiling import Tiling
from tp_plugins.launcher import Launcher
from tp_plugins.primitives import INTERPRETED, after_products, prefetch_bytes, release, wait
from tp_plugins.quantize.tiles import start_tile, store_tile

_ORDER_BLOCK = 1024
_DENSE_TILE = 8, 512


@triton.constexpr_function
def _magic(dtype: tl.dtype) -> int:
    """The bits of the power of two whose last bit is worth 1, so that `magic | code` is that power plus the code."""
    return 0x4300 if dtype.is_bf16() else 0x6400


@triton.constexpr_function
def _assembly(dtype: tl.dtype, shift: int) -> str:
    """$1 is a word of codes, $2 minus (magic + zero point), and $3 the scale. Before Hopper, bf16 has only `fma`."""
    kind, one = ("bf16x2", 0x3F80) if dtype.is_bf16() else ("f16x2", 0x3C00)
    return (
        f"{{ .reg .b32 t, one, nothing; mov.b32 one, {one * 0x10001}; mov.b32 nothing, 0x80008000;"
        f"shr.u32 t, $1, {shift}; lop3.b32 t, t, 0x000f000f, {_magic(dtype) * 0x10001}, 0xea;"
        f"fma.rn.{kind} t, t, one, $2; fma.rn.{kind} $0, t, $3, nothing; }}"
    )


@triton.jit
def _dequantize_nibble(halves: tl.tensor, entries: tl.tensor, SHIFT: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    scales, zeros = (entries & -16).to(tl.float32, bitcast=True), entries & 15
    if INTERPRETED or DTYPE.primitive_bitwidth == 32:
        weights = ((((halves.to(tl.int32) >> SHIFT) & 15) - zeros) * scales).to(DTYPE)
    else:
        offsets, scales = (zeros | (0x8000 | _magic(DTYPE))).to(tl.int16), scales.to(DTYPE)
        operands = [halves, offsets, scales]
        weights = tl.inline_asm_elementwise(_assembly(DTYPE, SHIFT), "=r,r,r,r", operands, scales.dtype, True, 2)
    return weights


@triton.jit
def _dequantize_tile(halves: tl.tensor, entries: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The halves of words [BN, BK / 4] and their group entries [BN, groups] -> W [BN, BK].

    In the layout that the tensor core takes from registers, the joins and the permutation only rename registers.
    """
    BN: tl.constexpr = halves.shape[0]
    BK: tl.constexpr = halves.shape[1] * 4
    halves, entries = halves.reshape(BN, entries.shape[1], BK // 4 // entries.shape[1]), entries[:, :, None]
    even = tl.join(_dequantize_nibble(halves, entries, 0, DTYPE), _dequantize_nibble(halves, entries, 8, DTYPE))
    odd = tl.join(_dequantize_nibble(halves, entries, 4, DTYPE), _dequantize_nibble(halves, entries, 12, DTYPE))
    return tl.join(even, odd).reshape(BN, BK // 32, 8, 4).permute(0, 1, 3, 2).reshape(BN, BK)


@triton.jit
def _load_part(
    rows: tl.tensor, step: tl.tensor, COUNT: tl.constexpr, LENGTH: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    """The `step`-th COUNT values of rows that are LENGTH long, with zeros past their end."""
    j = step * COUNT + tl.arange(0, COUNT)[None, :]
    return tl.load(rows + j) if WHOLE else tl.load(rows + j, j < LENGTH, 0)


@triton.jit(do_not_specialize=["num_tokens"])
def _w4a16_gemm(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, groups_ptr: tl.tensor, y_ptr: tl.tensor, flags_ptr: tl.tensor,
    num_tokens: tl.int32, GROUP: tl.constexpr, N: tl.constexpr, K: tl.constexpr, SPLITS: tl.constexpr,
    SPAN: tl.constexpr, BT: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """x [tokens, K] and weight [N, K / 8] -> y [tokens, SPLITS, N].

    It computes W x^T, so the weight is the operand that the tensor core takes from registers, and never returns to
    shared memory.
    """
    COUNT: tl.constexpr = max(1, BK // GROUP)
    block, blocks = tl.program_id(0) + tl.program_id(1) * tl.num_programs(0), tl.num_programs(0) * tl.num_programs(1)
    prefetch_groups(groups_ptr, N * (K // GROUP), block, blocks, PDL)
    bytes_ptr = weight_ptr.to(tl.pointer_type(tl.uint8))
    n, t = start_tile(bytes_ptr, flags_ptr, num_tokens, N, K // 2, SPAN // 2, BT, BN, PDL)
    row = (n % N).to(tl.int64)[:, None]
    rows, group_rows = weight_ptr.to(tl.pointer_type(tl.int16)) + row * (K // 4), groups_ptr + row * (K // GROUP)
    x_rows, k = x_ptr + t.to(tl.int64)[None, :] * K, tl.arange(0, BK)[:, None]
    t_mask, acc = t[None, :] < num_tokens, tl.zeros((BN, BT), tl.float32)
    WHOLE: tl.constexpr = SPLITS * SPAN == K
    for done in range(SPAN // BK):
        step = tl.program_id(1) * (SPAN // BK) + done
        halves = _load_part(rows, step, BK // 4, K // 4, WHOLE)
        entries = _load_part(group_rows, step * BK // (GROUP * COUNT), COUNT, K // GROUP, WHOLE)
        v = tl.load(x_rows + step * BK + k, t_mask if WHOLE else t_mask & (k < K - step * BK), 0.0)
        acc = after_products(tl.dot(_dequantize_tile(halves, entries, v.dtype), v, acc, input_precision="ieee"))
    store_tile(y_ptr, acc, n, t, num_tokens, N, SPLITS)


@triton.jit
def prefetch_groups(
    groups_ptr: tl.tensor, COUNT: tl.constexpr, block: tl.tensor, blocks: tl.tensor, PDL: tl.constexpr
) -> None:
    """Prefetch this thread block's share of the group entries, so that weights in L2 do not wait for theirs."""
    share = tl.cdiv(COUNT, 4 * blocks) * 4
    prefetch_bytes(groups_ptr + block * share, 4 * tl.minimum(share, COUNT - block * share), PDL)


def mma_gemm(batch: ForwardBatch, x: Tensor, weight: Tensor, groups: Tensor, y: Tensor, tiling: Tiling) -> None:
    (tokens, depth), width = x.shape, len(weight)
    batch.launcher(
        _w4a16_gemm, tiling.grid(tokens, width), x, weight, groups, y, batch.flags, tokens,
        GROUP=depth // groups.shape[1], **tiling.constants(width, depth),
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_rows"])
def _w4a16_dequantize(
    weight_ptr: tl.tensor, groups_ptr: tl.tensor, dense_ptr: tl.tensor, num_rows: tl.int32, GROUP: tl.constexpr,
    K: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """weight [rows, K / 8] -> dense [rows, K]."""
    step = tl.program_id(0) % tl.cdiv(K, BK)
    n = tl.program_id(0) // tl.cdiv(K, BK) * BN + tl.arange(0, BN)[:, None]
    row, k = tl.minimum(n, num_rows - 1).to(tl.int64), step * BK + tl.arange(0, BK)[None, :]
    halves = _load_part(weight_ptr.to(tl.pointer_type(tl.int16)) + row * (K // 4), step, BK // 4, K // 4, K % BK == 0)
    entries = _load_part(groups_ptr + row * (K // GROUP), step, BK // GROUP, K // GROUP, K % BK == 0)
    weights = _dequantize_tile(halves, entries, dense_ptr.dtype.element_ty)
    wait(PDL)  # an earlier kernel may still be using this memory
    tl.store(dense_ptr + row * K + k, weights, (n < num_rows) & (k < K))


def dequantize(launcher: Launcher, weight: Tensor, groups: Tensor, dense: Tensor) -> None:
    (rows, depth), (block_rows, block_depth) = dense.shape, _DENSE_TILE
    launcher(
        _w4a16_dequantize, (triton.cdiv(rows, block_rows) * triton.cdiv(depth, block_depth),), weight, groups, dense,
        rows, GROUP=depth // groups.shape[1], K=depth, BN=block_rows, BK=block_depth,
    )  # fmt: skip


@triton.jit
def _w4a16_reorder(
    x_ptr: tl.tensor, order_ptr: tl.tensor, out_ptr: tl.tensor, FEATURES: tl.constexpr, K: tl.constexpr,
    BK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """x [tokens, FEATURES] -> out [tokens, K], in the weight's order and with zeros as padding."""
    release(PDL)
    row = (tl.program_id(0) // tl.cdiv(K, BK)).to(tl.int64)
    k = tl.program_id(0) % tl.cdiv(K, BK) * BK + tl.arange(0, BK)
    column = tl.load(order_ptr + k, k < K, FEATURES)
    wait(PDL)
    tl.store(out_ptr + row * K + k, tl.load(x_ptr + row * FEATURES + column, column < FEATURES, 0.0), k < K)


def reorder(batch: ForwardBatch, inputs: Tensors, workspace: Tensor) -> Tensor:
    """`x` in the weight's order: itself, or a copy at the start of the workspace."""
    x, order = inputs["x"], inputs.get("order")
    if order is None:
        return x
    (tokens, features), depth = x.shape, len(order)
    out = TensorSpec((tokens, depth), x.dtype).inside(workspace)
    grid = (tokens * triton.cdiv(depth, _ORDER_BLOCK),)
    batch.launcher(_w4a16_reorder, grid, x, order, out, FEATURES=features, K=depth, BK=_ORDER_BLOCK)
    return out
