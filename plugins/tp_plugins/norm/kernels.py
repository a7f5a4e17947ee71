"""Bias, residual and RMSNorm in one read of the row."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import Batch
from tp_plugins.contract import Tensors
from tp_plugins.primitives import release, table_entry, wait, weight_or_replacement


@triton.jit(do_not_specialize=["module"])
def _add_norm(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, residual: tl.tensor, normed: tl.tensor, summed: tl.tensor,
    slots: tl.tensor, table: tl.tensor, module: tl.int32, eps: tl.float32,
    MODULES: tl.constexpr, N: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One block a token. The weight is in registers before the input exists."""
    release(PDL)
    row, n = tl.program_id(0).to(tl.int64), tl.arange(0, BN)
    entry = table_entry(table, tl.load(slots + row), module, MODULES)
    w = tl.load(weight_or_replacement(weight, entry) + n, n < N, 0.0).to(tl.float32)
    wait(PDL)
    h = tl.load(x + row * N + n, n < N, 0.0).to(tl.float32)
    if bias is not None:
        h += tl.load(bias + n, n < N, 0.0).to(tl.float32)
    if residual is not None:
        h += tl.load(residual + row * N + n, n < N, 0.0).to(tl.float32)
    tl.store(summed + row * N + n, h, n < N)
    tl.store(normed + row * N + n, h * tl.rsqrt(tl.sum(h * h) / N + eps) * w, n < N)


def add_norm(batch: Batch, inputs: Tensors, outputs: Sequence[Tensor], module: int, eps: float) -> None:
    tokens, width = inputs["x"].shape
    block = triton.next_power_of_2(width)
    batch.launcher(
        _add_norm, (tokens,), inputs["x"], inputs["weight"], inputs.get("bias"), inputs.get("residual"), *outputs,
        batch.slots, batch.adapters.entries, module, eps,
        MODULES=batch.adapters.modules, N=width, BN=block, num_warps=max(1, min(16, block // 512)),
    )  # fmt: skip
