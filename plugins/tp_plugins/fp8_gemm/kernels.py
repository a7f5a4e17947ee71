"""The FP8 GEMM on tensor cores, for every kind of scale."""

import dataclasses

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Tensors
from tp_plugins.gemm.tiling import Tiling
from tp_plugins.launcher import Launcher
from tp_plugins.primitives import after_products
from tp_plugins.quantize.kernels import GROUP, decode_fp8
from tp_plugins.quantize.tiles import start_tile, store_tile

_DENSE_BLOCK = 2048
_TYPES = {None: None, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


@triton.jit(do_not_specialize=["num_tokens"])
def _fp8_gemm(
    x_ptr: tl.tensor, act_scales_ptr: tl.tensor, weight_ptr: tl.tensor, weight_scales_ptr: tl.tensor, y_ptr: tl.tensor,
    flags_ptr: tl.tensor, num_tokens: tl.int32,
    X_WIDTH: tl.constexpr, X_OFFSET: tl.constexpr, X_GROUPS: tl.constexpr, W_GROUPS: tl.constexpr, WIDE: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, SPLITS: tl.constexpr, SPAN: tl.constexpr,
    BT: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """x [tokens, X_WIDTH], whose first column is input X_OFFSET, and weight [N, K] -> y [tokens, SPLITS, N].

    It computes W x^T, so the few tokens lie along the MMA's short axis. Group scales apply at each step over K, and
    the others once at the end. With WIDE, the operands are E4M3 bytes that are dequantised to that type.
    """
    n, t = start_tile(weight_ptr, flags_ptr, num_tokens, N, K, SPAN, BT, BN, PDL)
    first, t_mask = tl.program_id(1) * SPAN, t < num_tokens
    rows = weight_ptr + (n % N).to(tl.int64)[:, None] * K
    x_rows = x_ptr + (t.to(tl.int64)[None, :] * X_WIDTH - X_OFFSET)
    channel_scale = tl.load(weight_scales_ptr + n % N) if W_GROUPS == 1 else tl.full((BN,), 1.0, tl.float32)
    token_scale = tl.load(act_scales_ptr + t, t_mask, 0.0) if X_GROUPS == 1 else tl.full((BT,), 1.0, tl.float32)
    acc = tl.zeros((BN, BT), tl.float32)
    for done in range(0, SPAN, BK):
        k = first + done + tl.arange(0, BK)
        if SPAN * SPLITS == K and X_WIDTH == K:
            w, v = tl.load(rows + k[None, :]), tl.load(x_rows + k[:, None], t_mask[None, :], 0.0)
        else:
            k_mask = (k >= X_OFFSET) & (k < X_OFFSET + X_WIDTH)
            w = tl.load(rows + k[None, :], k[None, :] < K, 0.0)
            v = tl.load(x_rows + k[:, None], t_mask[None, :] & k_mask[:, None], 0.0)
        if WIDE is not None:
            w = decode_fp8(w, WIDE, PDL)
            if X_GROUPS > 0:
                v = decode_fp8(v, WIDE, PDL)
        if W_GROUPS > 1 or X_GROUPS > 1:
            group = tl.minimum(first + done, K - 1) // GROUP
            part = tl.dot(w, v, input_precision="ieee")
            if W_GROUPS > 1:
                part *= tl.load(weight_scales_ptr + group * N + n % N)[:, None]
            if X_GROUPS > 1:
                part *= tl.load(act_scales_ptr + t * X_GROUPS + group, t_mask, 0.0)[None, :]
            acc += part
        else:
            acc = tl.dot(w, v, acc, input_precision="ieee")
            if WIDE is not None:
                acc = after_products(acc)
    store_tile(y_ptr, acc * channel_scale[:, None] * token_scale[None, :], n, t, num_tokens, N, SPLITS)


def fp8_gemm(
    batch: ForwardBatch, inputs: Tensors, y: Tensor, tiling: Tiling, offset: int, wide: torch.dtype | None
) -> None:
    """With `wide`, the operands are multiplied in that type."""
    x, act_scales, weight = inputs["x"], inputs.get("act_scales"), inputs["weight"]
    if wide:
        x, weight = x if act_scales is None else x.view(torch.int8), weight.view(torch.int8)
        most = 256 // wide.itemsize  # what shared memory holds
        tiling = dataclasses.replace(tiling, tokens=min(tiling.tokens, most), depth=min(tiling.depth, most), stages=2)
    batch.launcher(
        _fp8_gemm, tiling.grid(len(x), len(weight)),
        x, act_scales, weight, inputs["weight_scales"], y, batch.flags, len(x),
        X_WIDTH=x.shape[1], X_OFFSET=offset if act_scales is None else 0,
        X_GROUPS=0 if act_scales is None else act_scales.shape[1], W_GROUPS=len(inputs["weight_scales"]),
        WIDE=_TYPES[wide], **tiling.constants(*weight.shape),
    )  # fmt: skip


@triton.jit(do_not_specialize=["start"])
def _fp8_dense_rows(
    weight_ptr: tl.tensor, scales_ptr: tl.tensor, dense_ptr: tl.tensor, start: tl.int32, N: tl.constexpr,
    K: tl.constexpr, GROUPED: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Rows of weight [N, K] from `start` -> dense [rows, K]."""
    row, group = tl.program_id(0).to(tl.int64), tl.program_id(1) * (BK // GROUP) + tl.arange(0, BK // GROUP)[:, None]
    k, mask = group * GROUP + tl.arange(0, GROUP), group < K // GROUP
    scales = tl.load(scales_ptr + GROUPED * group * N + start + row, mask)
    codes = tl.load(weight_ptr + (start + row) * K + k, mask)
    tl.store(dense_ptr + row * K + k, decode_fp8(codes, tl.float32, PDL) * scales, mask)


def dense_rows(inputs: Tensors, start: int, dense: Tensor) -> None:
    weight, scales = inputs["weight"].view(torch.int8), inputs["weight_scales"]
    width, depth = weight.shape
    Launcher()(
        _fp8_dense_rows, (len(dense), triton.cdiv(depth, _DENSE_BLOCK)), weight, scales, dense, start, N=width, K=depth,
        GROUPED=int(len(scales) > 1), BK=_DENSE_BLOCK,
    )  # fmt: skip
