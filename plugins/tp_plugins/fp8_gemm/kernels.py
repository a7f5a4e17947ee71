"""The FP8 GEMM on tensor cores, for every kind of scale."""

import dataclasses

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Tensors
from tp_plugins.gemm.tiling import Tiling
from tp_plugins.quantize.kernels import GROUP, decode_fp8
from tp_plugins.quantize.tiles import start, store

_TYPES = {None: None, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


@triton.jit(do_not_specialize=["tokens"])
def _fp8_gemm(
    x: tl.tensor, act_scales: tl.tensor, weight: tl.tensor, weight_scales: tl.tensor, y: tl.tensor,
    flags: tl.tensor, tokens: tl.int32,
    X_WIDTH: tl.constexpr, X_OFFSET: tl.constexpr, X_GROUPS: tl.constexpr, W_GROUPS: tl.constexpr, WIDE: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, SPLITS: tl.constexpr, SPAN: tl.constexpr,
    BT: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """x [tokens, X_WIDTH], whose first column is input X_OFFSET, and weight [N, K] -> y [tokens, SPLITS, N].

    The weight is the tensor core's tall operand, so few tokens waste little of it. Scales by group are applied to each
    step's GEMM, and the others once at the end. With WIDE, the operands are bytes, to be multiplied in that type.
    """
    n, t = start(weight, flags, tokens, N, K, SPAN, BT, BN, PDL)
    first, live = tl.program_id(1) * SPAN, t < tokens
    rows, x_rows = weight + (n % N).to(tl.int64)[:, None] * K, x + (t.to(tl.int64)[None, :] * X_WIDTH - X_OFFSET)
    channel_scale = tl.load(weight_scales + n % N) if W_GROUPS == 1 else tl.full((BN,), 1.0, tl.float32)
    token_scale = tl.load(act_scales + t, live, 0.0) if X_GROUPS == 1 else tl.full((BT,), 1.0, tl.float32)
    total = tl.zeros((BN, BT), tl.float32)
    for done in range(0, SPAN, BK):
        k = first + done + tl.arange(0, BK)
        if SPAN * SPLITS == K and X_WIDTH == K:
            w, v = tl.load(rows + k[None, :]), tl.load(x_rows + k[:, None], live[None, :], 0.0)
        else:
            inside = (k >= X_OFFSET) & (k < X_OFFSET + X_WIDTH)
            w = tl.load(rows + k[None, :], k[None, :] < K, 0.0)
            v = tl.load(x_rows + k[:, None], live[None, :] & inside[:, None], 0.0)
        if WIDE is not None:
            w = decode_fp8(w, WIDE, PDL)
            if X_GROUPS > 0:
                v = decode_fp8(v, WIDE, PDL)
        if W_GROUPS > 1 or X_GROUPS > 1:
            group = tl.minimum(first + done, K - 1) // GROUP
            part = tl.dot(w, v, input_precision="ieee")
            if W_GROUPS > 1:
                part *= tl.load(weight_scales + group * N + n % N)[:, None]
            if X_GROUPS > 1:
                part *= tl.load(act_scales + t * X_GROUPS + group, live, 0.0)[None, :]
            total += part
        else:
            total = tl.dot(w, v, total, input_precision="ieee")
    store(y, total * channel_scale[:, None] * token_scale[None, :], n, t, tokens, N, SPLITS)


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
