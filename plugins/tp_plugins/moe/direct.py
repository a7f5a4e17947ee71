"""The path for a few tokens, where latency decides: no grouping, and one kernel for each GEMM with its adapter."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Tensors
from tp_plugins.moe import FusedMoe, Projection, tiling
from tp_plugins.moe.product import (
    ProductConfig,
    load_b,
    load_gain,
    multiply,
    operands,
    rows_of_a,
    store_product,
    weight_rows,
)
from tp_plugins.moe.routing import choose_expert, count_tokens
from tp_plugins.primitives import prefetch_bytes, release, table_entry, wait


@triton.jit(do_not_specialize=["num_tiles", "module", "prefetch"])
def _direct_gemm(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, scales_ptr: tl.tensor, bias_ptr: tl.tensor, out_ptr: tl.tensor,
    logits_ptr: tl.tensor, chosen_ptr: tl.tensor, down_ptr: tl.tensor, prefetch: tl.int32, tiles_ptr: tl.tensor,
    num_tiles: tl.int32, adapter_slots_ptr: tl.tensor, table_ptr: tl.tensor, module: tl.int32, CONFIG: tl.constexpr,
    RANKS: tl.constexpr, DOWN_SIZE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A thread block takes some rows of one assignment's expert, which it picks from the logits itself.

    It repeats the adapter's shrink, whose A comes from L2. In `gate_up` it ends by prefetching its share of the
    expert's `down`, so that memory stays busy until that kernel runs.
    """
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    block, assignment = tl.program_id(0), tl.program_id(1)
    token, t = assignment // CONFIG.top_k, tl.arange(0, tl.constexpr(CONFIG.block_t))
    real = token < count_tokens(tiles_ptr, num_tiles)
    entry = table_entry(table_ptr, tl.load(adapter_slots_ptr + token), module, CONFIG.modules)
    if CONFIG.sections == 2:
        wait(PDL)
        release(PDL)
    expert = choose_expert(logits_ptr + token * CONFIG.experts, assignment % CONFIG.top_k, CONFIG.experts)
    if CONFIG.sections == 2:
        tl.store(chosen_ptr + assignment, tl.where(real, expert, -1), block == 0)
    rows = weight_rows(expert, block, CONFIG)
    a_ptrs, a_mask, scale = rows_of_a(entry, expert, 0, RANKS, DTYPE, CONFIG)
    b, gain = load_b(entry, rows, 0, RANKS, DTYPE, CONFIG), load_gain(entry, rows)
    if CONFIG.sections == 1:
        wait(PDL)
        release(PDL)
    if real:
        x_ptrs = x_ptr + (token if CONFIG.sections == 2 else assignment) * CONFIG.depth + 0 * t
        acc, shrunk = multiply(weight_ptr, scales_ptr, rows, x_ptrs, t == 0, a_ptrs, a_mask, CONFIG, PDL)
        if CONFIG.sections == 2 and prefetch > 0:
            share = DOWN_SIZE // tl.num_programs(0)
            prefetch_bytes(down_ptr + expert.to(tl.int64) * DOWN_SIZE + block * share, prefetch, PDL)
        # Only the first column is a token. A `dot` here would reuse the shared memory of those above with another
        # swizzle, for which ptxas 12.8 can compute a wrong wgmma descriptor, and the kernel then faults.
        expanded = tl.sum(b.to(tl.float32) * (tl.sum(shrunk, 1) * scale)[None, :], 1)
        acc = (acc + expanded[:, None]) * gain[:, None]
        store_product(acc, bias_ptr, rows, block, out_ptr + assignment * CONFIG.width + 0 * t, t == 0, CONFIG)


def direct_gemm(
    batch: ForwardBatch, op: FusedMoe, inputs: Tensors, name: Projection, x: Tensor, chosen: Tensor, out: Tensor
) -> None:
    tiles = tiling.DIRECT_MXFP4 if inputs[name].dtype == torch.uint8 else tiling.DIRECT
    tile, down = getattr(tiles, name), operands(inputs, "down")[0]
    if not batch.launcher.roomy:
        tile = tile._replace(stages=min(tile.stages, 3))
    config = ProductConfig.of(op, batch, inputs, name, x, tiles.tokens, tile)
    assert down is not None
    prefetch = min(down[0].nbytes, tiling.PREFETCH_BYTES // len(out)) // config.blocks()
    batch.launcher(
        _direct_gemm, (config.blocks(), len(out)), x, *operands(inputs, name), out, inputs["router_logits"], chosen,
        down, prefetch, batch.tiles, len(batch.tiles), batch.adapter_slots, batch.adapters.entries,
        op.first_module(name), CONFIG=config, RANKS=batch.rank_limit, DOWN_SIZE=down[0].numel(),
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
