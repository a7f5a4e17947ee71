"""Bias, residual, RMSNorm and quantisation in one read of the row."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Tensors
from tp_plugins.norm import RmsNorm
from tp_plugins.primitives import release, table_entry, wait, weight_or_replacement
from tp_plugins.quantize.kernels import rounding_arguments, store_rounded


@triton.jit(do_not_specialize=["module"])
def _add_norm(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, residual: tl.tensor, normed: tl.tensor, summed: tl.tensor,
    adapter_slots: tl.tensor, table: tl.tensor, module: tl.int32, eps: tl.float32,
    input_scale: tl.tensor, codes: tl.tensor, scales: tl.tensor, sums: tl.tensor, HOW: tl.constexpr,
    MODULES: tl.constexpr, N: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One block a token. The weight is in registers before the input exists."""
    release(PDL)
    row, n = tl.program_id(0).to(tl.int64), tl.arange(0, BN)
    entry = table_entry(table, tl.load(adapter_slots + row), module, MODULES)
    w = tl.load(weight_or_replacement(weight, entry) + n, n < N, 0.0).to(tl.float32)
    wait(PDL)
    h = tl.load(x + row * N + n, n < N, 0.0).to(tl.float32)
    if bias is not None:
        h += tl.load(bias + n, n < N, 0.0).to(tl.float32)
    if residual is not None:
        h += tl.load(residual + row * N + n, n < N, 0.0).to(tl.float32)
    tl.store(summed + row * N + n, h, n < N)
    result = (h * tl.rsqrt(tl.sum(h * h) / N + eps) * w).to(normed.dtype.element_ty)
    tl.store(normed + row * N + n, result, n < N)
    if codes is not None:
        store_rounded(result.to(tl.float32), row, input_scale, codes, scales, sums, HOW, PDL)


def add_norm(batch: ForwardBatch, norm: RmsNorm, inputs: Tensors, outputs: Sequence[Tensor]) -> None:
    tokens, width = inputs["x"].shape
    block = triton.next_power_of_2(outputs[2].shape[1] if norm.quantize else width)
    rounding = rounding_arguments(norm.quantize, inputs, outputs[2:]) if norm.quantize else (None,) * 5
    batch.launcher(
        _add_norm, (tokens,), inputs["x"], inputs["weight"], inputs.get("bias"), inputs.get("residual"), *outputs[:2],
        batch.adapter_slots, batch.adapters.entries, norm.module, norm.eps, *rounding,
        MODULES=batch.adapters.modules, N=width, BN=block, num_warps=max(1, min(16, block // 512)),
    )  # fmt: skip
