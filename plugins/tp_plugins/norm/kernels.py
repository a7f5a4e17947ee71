"""Bias, residual, RMSNorm and quantisation in one read of the row."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Tensors
from tp_plugins.norm import RmsNorm
from tp_plugins.primitives import release, table_entry, wait, weight_or_replacement
from tp_plugins.quantize.kernels import quantize_args, store_quantized


@triton.jit(do_not_specialize=["module"])
def _add_norm(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, residual_ptr: tl.tensor, normed_ptr: tl.tensor,
    summed_ptr: tl.tensor, adapter_slots_ptr: tl.tensor, table_ptr: tl.tensor, module: tl.int32, eps: tl.float32,
    input_scale_ptr: tl.tensor, codes_ptr: tl.tensor, scales_ptr: tl.tensor, sums_ptr: tl.tensor, CONFIG: tl.constexpr,
    MODULES: tl.constexpr, N: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """x [tokens, N] -> normed and summed, one thread block a token. It loads the weight while it waits for x."""
    release(PDL)
    row, n = tl.program_id(0).to(tl.int64), tl.arange(0, BN)
    entry = table_entry(table_ptr, tl.load(adapter_slots_ptr + row), module, MODULES)
    w = tl.load(weight_or_replacement(weight_ptr, entry) + n, n < N, 0.0).to(tl.float32)
    wait(PDL)
    h = tl.load(x_ptr + row * N + n, n < N, 0.0).to(tl.float32)
    if bias_ptr is not None:
        h += tl.load(bias_ptr + n, n < N, 0.0).to(tl.float32)
    if residual_ptr is not None:
        h += tl.load(residual_ptr + row * N + n, n < N, 0.0).to(tl.float32)
    tl.store(summed_ptr + row * N + n, h, n < N)
    result = (h * tl.rsqrt(tl.sum(h * h) / N + eps) * w).to(normed_ptr.dtype.element_ty)
    tl.store(normed_ptr + row * N + n, result, n < N)
    if codes_ptr is not None:
        store_quantized(result.to(tl.float32), row, input_scale_ptr, codes_ptr, scales_ptr, sums_ptr, CONFIG, PDL)


def add_norm(batch: ForwardBatch, norm: RmsNorm, inputs: Tensors, outputs: Sequence[Tensor]) -> None:
    tokens, width = inputs["x"].shape
    block = triton.next_power_of_2(outputs[2].shape[1] if norm.quantize else width)
    quantization = quantize_args(norm.quantize, inputs, outputs[2:]) if norm.quantize else (None,) * 5
    batch.launcher(
        _add_norm, (tokens,), inputs["x"], inputs["weight"], inputs.get("bias"), inputs.get("residual"), *outputs[:2],
        batch.adapter_slots, batch.adapters.entries, norm.module, norm.eps, *quantization,
        MODULES=batch.adapters.modules, N=width, BN=block, num_warps=max(1, min(16, block // 512)),
    )  # fmt: skip
