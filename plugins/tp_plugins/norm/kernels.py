"""All-reduce, bias, post-norm, residual, RMSNorm and quantisation in one read of the row."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.all_reduce import PeerBuffers
from tp_plugins.all_reduce.kernels import peer_args, sum_over_ranks
from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Tensors
from tp_plugins.norm import MeanSquares, RmsNorm
from tp_plugins.primitives import release, table_entry, wait, weight_or_replacement
from tp_plugins.quantize.kernels import quantize_args, store_quantized


@triton.jit
def _load_weight(
    weight_ptr: tl.tensor, entry: tl.tensor, n: tl.tensor, mask: tl.tensor, OFFSET: tl.constexpr
) -> tl.tensor:
    """OFFSET + columns `n` of a norm's weight, or of the copy that the adapter saved, in float32."""
    weight = tl.load(weight_or_replacement(weight_ptr, entry) + n, mask, 0.0).to(tl.float32)
    if OFFSET != 0:
        weight += OFFSET
    return weight


@triton.jit(do_not_specialize=["module", "post_module", "rank"])
def _add_norm(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, residual_ptr: tl.tensor, post_weight_ptr: tl.tensor,
    layer_scale_ptr: tl.tensor, normed_ptr: tl.tensor, summed_ptr: tl.tensor, adapter_slots_ptr: tl.tensor,
    table_ptr: tl.tensor, module: tl.int32, post_module: tl.int32, eps: tl.float32, input_scale_ptr: tl.tensor,
    codes_ptr: tl.tensor, scales_ptr: tl.tensor, sums_ptr: tl.tensor, CONFIG: tl.constexpr, own_ptr: tl.tensor,
    addresses_ptr: tl.tensor, rank: tl.tensor, LAYOUT: tl.constexpr, MODULES: tl.constexpr, GROUPS: tl.constexpr,
    N: tl.constexpr, OFFSET: tl.constexpr, SCALE: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """x [tokens GROUPS, N] -> normed and summed, one thread block a row. It loads the weights while it waits for x."""
    release(PDL)
    row, n = tl.program_id(0).to(tl.int64), tl.arange(0, BN)
    adapter_slot = tl.load(adapter_slots_ptr + row // GROUPS)
    if weight_ptr is not None:
        w = _load_weight(weight_ptr, table_entry(table_ptr, adapter_slot, module, MODULES), n, n < N, OFFSET)
    if post_weight_ptr is not None:
        post_entry = table_entry(table_ptr, adapter_slot, post_module, MODULES)
        post_w = _load_weight(post_weight_ptr, post_entry, n, n < N, OFFSET)
    if layer_scale_ptr is not None:
        layer_scale = tl.load(layer_scale_ptr).to(tl.float32)
    wait(PDL)
    x = tl.load(x_ptr + row * N + n, n < N, 0.0)
    if own_ptr is not None:
        x = sum_over_ranks(x, row, n, n < N, own_ptr, addresses_ptr, rank, LAYOUT)
    h = x.to(tl.float32)
    if bias_ptr is not None:
        h += tl.load(bias_ptr + row % GROUPS * N + n, n < N, 0.0).to(tl.float32)
    if residual_ptr is not None:  # before the post-norm's barrier, so that both loads are in flight at once
        residual = tl.load(residual_ptr + row * N + n, n < N, 0.0).to(tl.float32)
    if post_weight_ptr is not None:
        h *= tl.rsqrt(tl.sum(h * h) / N + eps) * post_w
    if SCALE != 1:
        h *= SCALE
    if residual_ptr is not None:
        h += residual
    if layer_scale_ptr is not None:
        h *= layer_scale
    tl.store(summed_ptr + row * N + n, h, n < N)
    if weight_ptr is not None:
        h = h * tl.rsqrt(tl.sum(h * h) / N + eps) * w
    result = h.to(normed_ptr.dtype.element_ty)
    tl.store(normed_ptr + row * N + n, result, n < N)
    if codes_ptr is not None:
        store_quantized(result.to(tl.float32), row, input_scale_ptr, codes_ptr, scales_ptr, sums_ptr, CONFIG, PDL)


def add_norm(
    batch: ForwardBatch, norm: RmsNorm, inputs: Tensors, outputs: Sequence[Tensor], peers: PeerBuffers | None = None
) -> None:
    """With `peers`, `x` is this rank's term of a sum."""
    rows, width = len(inputs["x"]) * norm.groups, inputs["x"].shape[1] // norm.groups
    block = triton.next_power_of_2(outputs[2].shape[1] if norm.quantize else width)
    quantization = quantize_args(norm.quantize, inputs, outputs[2:]) if norm.quantize else (None,) * 5
    batch.launcher(
        _add_norm, (rows,), *map(inputs.get, ("x", "weight", "bias", "residual", "post_weight", "layer_scale")),
        *outputs[:2], batch.adapter_slots, batch.adapters.entries, norm.module, norm.post_module, norm.eps,
        *quantization, *(peer_args(peers) if peers else (None,) * 4), MODULES=batch.adapters.modules,
        GROUPS=norm.groups, N=width, OFFSET=norm.offset, SCALE=norm.scale, BN=block,
        num_warps=max(1, min(16, block // 512)),
    )  # fmt: skip


@triton.jit
def _mean_squares(
    x_ptr: tl.tensor, out_ptr: tl.tensor, N: tl.constexpr, WIDTHS: tl.constexpr, COUNTS: tl.constexpr,
    BN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """x [tokens, N] -> out [tokens, 2], one thread block for each result."""
    release(PDL)
    row, run, n = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BN)
    wait(PDL)
    x = tl.load(x_ptr + row * N + run * WIDTHS[0] + n, n < tl.where(run == 0, WIDTHS[0], WIDTHS[1]), 0.0).to(tl.float32)
    tl.store(out_ptr + row * 2 + run, tl.sum(x * x) / tl.where(run == 0, COUNTS[0], COUNTS[1]))


def mean_squares(batch: ForwardBatch, plugin: MeanSquares, x: Tensor, out: Tensor) -> None:
    block = triton.next_power_of_2(max(plugin.widths))
    batch.launcher(
        _mean_squares, (len(x), 2), x, out, N=x.shape[1], WIDTHS=plugin.widths, COUNTS=plugin.counts, BN=block,
        num_warps=max(1, min(16, block // 512)),
    )  # fmt: skip
