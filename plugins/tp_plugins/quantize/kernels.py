"""Quantises a row in one read of it. FP8 travels as bytes, because Triton has no such type on cards older than Ada."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_plugins import quantize as definition
from tp_plugins.activation.kernels import activate
from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Tensors
from tp_plugins.primitives import release, wait

GROUP = tl.constexpr(definition.GROUP)
_FP8_MAX = tl.constexpr(definition.FP8_MAX)
_SMALLEST_MAXIMUM = tl.constexpr(definition.SMALLEST_MAXIMUM)


class QuantizeConfig(NamedTuple):
    """The compile-time constants of a `Quantize`."""

    fp8: bool
    grouped: bool
    depth: int


def quantize_args(plugin: definition.Quantize, inputs: Tensors, outputs: Sequence[Tensor]) -> tuple[object, ...]:
    """input_scale, codes, scales, sums and CONFIG, for `store_quantized`."""
    codes, scales, *sums = outputs
    config = QuantizeConfig(plugin.kind == "fp8", plugin.grouped, codes.shape[1])
    return inputs.get("input_scale"), codes.view(torch.int8), scales, sums[0] if sums else None, config


@triton.jit
def _encode_fp8(values: tl.tensor, HOPPER: tl.constexpr) -> tl.tensor:
    """E4M3 bits, rounded to nearest even and saturated."""
    if HOPPER:
        bits = values.to(tl.float8e4nv).to(tl.int8, bitcast=True)
    else:
        size = tl.minimum(tl.abs(values), _FP8_MAX)
        wide = size.to(tl.int32, bitcast=True)
        normal = ((wide + 0x7FFFF + ((wide >> 20) & 1)) >> 20) - (120 << 3)
        tiny = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF  # the last place of 2^14 is E4M3's smallest step
        bits = (tl.where(size < 0.015625, tiny, normal) | tl.where(values < 0, 0x80, 0)).to(tl.int8)
    return bits


@triton.jit
def decode_fp8(bits: tl.tensor, DTYPE: tl.constexpr, HOPPER: tl.constexpr) -> tl.tensor:
    """The exact values of E4M3 bits."""
    if HOPPER:
        values = bits.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        wide = bits.to(tl.int16)
        values = (((wide & 0x7F) << 7) | ((wide & 0x80) << 8)).to(tl.float16, bitcast=True) * 256.0
    return values.to(DTYPE)


@triton.jit
def store_quantized(
    values: tl.tensor, row: tl.tensor, input_scale_ptr: tl.tensor, codes_ptr: tl.tensor, scales_ptr: tl.tensor,
    sums_ptr: tl.tensor, CONFIG: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Quantise one token's float32 values, which are zero past the row's ends."""
    BLOCK: tl.constexpr = values.shape[0]
    STEP: tl.constexpr = 1 / _FP8_MAX if CONFIG.fp8 else 1 / 127
    if CONFIG.grouped:
        groups, g = tl.reshape(values, (BLOCK // GROUP, GROUP)), tl.arange(0, BLOCK // GROUP)
        scale = tl.maximum(tl.max(tl.abs(groups), 1), _SMALLEST_MAXIMUM) * STEP
        tl.store(scales_ptr + row * (CONFIG.depth // GROUP) + g, scale, g < CONFIG.depth // GROUP)
        steps = tl.reshape(groups * tl.div_rn(1.0, scale)[:, None], (BLOCK,))
    else:
        if input_scale_ptr is not None:
            scale = tl.load(input_scale_ptr)
        else:
            scale = tl.maximum(tl.max(tl.abs(values)), _SMALLEST_MAXIMUM) * STEP
        tl.store(scales_ptr + row, scale)
        steps = values * tl.div_rn(1.0, scale)
    k = tl.arange(0, BLOCK)
    if CONFIG.fp8:
        tl.store(codes_ptr + row * CONFIG.depth + k, _encode_fp8(steps, PDL), k < CONFIG.depth)
    else:
        # Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
        whole = (tl.clamp(steps, -127.0, 127.0) + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000
        tl.store(codes_ptr + row * CONFIG.depth + k, whole.to(tl.int8), k < CONFIG.depth)
        tl.store(sums_ptr + row, tl.sum(whole).to(tl.float32) * scale)


@triton.jit
def _quantize(
    x_ptr: tl.tensor, input_scale_ptr: tl.tensor, codes_ptr: tl.tensor, scales_ptr: tl.tensor, sums_ptr: tl.tensor,
    CONFIG: tl.constexpr, K: tl.constexpr, OFFSET: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """x [tokens, K] -> codes [tokens, depth]. A thread block keeps a token in registers from its scale to its codes."""
    release(PDL)
    row, k = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    mask = k < OFFSET + K
    if OFFSET > 0:
        mask &= k >= OFFSET
    wait(PDL)
    at = x_ptr + (row * (K if GATED is None else 2 * K) - OFFSET) + k
    values = tl.load(at, mask, 0.0).to(tl.float32)
    if GATED is not None:
        values = activate(values, GATED) * tl.load(at + K, mask, 0.0).to(tl.float32)
    store_quantized(values, row, input_scale_ptr, codes_ptr, scales_ptr, sums_ptr, CONFIG, PDL)


def quantize(batch: ForwardBatch, plugin: definition.Quantize, inputs: Tensors, outputs: Sequence[Tensor]) -> None:
    x, block = inputs["x"], triton.next_power_of_2(outputs[0].shape[1])
    batch.launcher(
        _quantize, (len(x),), x, *quantize_args(plugin, inputs, outputs),
        K=x.shape[1] // 2 if plugin.gated else x.shape[1], OFFSET=plugin.offset, GATED=plugin.gated, BLOCK=block,
        num_warps=max(1, min(16, block // 512)),
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def _dequantize(
    codes_ptr: tl.tensor, scale_ptr: tl.tensor, out_ptr: tl.tensor, count: tl.int64, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    release(PDL)
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    wait(PDL)
    out, codes = out_ptr + at, tl.load(codes_ptr + at, at < count, 0)
    tl.store(out, decode_fp8(codes, tl.float32, PDL) * tl.load(scale_ptr), at < count)


def dequantize(batch: ForwardBatch, codes: Tensor, scale: Tensor, out: Tensor) -> None:
    count = codes.numel()
    batch.launcher(_dequantize, (triton.cdiv(count, 1024),), codes.view(torch.int8), scale, out, count, BLOCK=1024)
