"""The path for many tokens. A tile is one expert's, whatever their adapters, so the weight is read once a tile.

The shrink waits for the input and then releases the GEMM, which runs beside it and waits only before the expand. Both
loop over the adapters in a tile, 16 ranks at a time, so one compiled kernel serves every rank.
"""

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Tensors
from tp_plugins.moe import Buffers, FusedMoe, Projection, tiling
from tp_plugins.moe.product import (
    ProductConfig,
    highest_rank,
    load_b,
    load_gain,
    load_k,
    multiply,
    operands,
    rows_of_a,
    store_product,
    weight_rows,
)
from tp_plugins.moe.routing import ExpertTile, find_tile
from tp_plugins.primitives import release, table_entry, wait

_RANKS = tl.constexpr(16)
_NO_SLOT = tl.constexpr(1 << 30)


@triton.jit
def _next_slot(adapter_slots: tl.tensor, after: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(adapter_slots > after, adapter_slots, _NO_SLOT))


@triton.jit
def _input_rows(x_ptr: tl.tensor, tile: ExpertTile, CONFIG: tl.constexpr) -> tl.tensor:
    rows = tile.assignments // CONFIG.top_k if CONFIG.sections == 2 else tile.assignments
    return x_ptr + rows.to(tl.int64) * CONFIG.depth


@triton.jit
def _shrunk_at(
    shrunk_ptr: tl.tensor, tile: ExpertTile, first_rank: tl.tensor, max_rank: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """[tokens, a block of ranks of each section in turn]"""
    starts = (tile.assignments.to(tl.int64) * max_rank + first_rank) * CONFIG.sections
    return shrunk_ptr + starts[:, None] + tl.arange(0, CONFIG.sections * _RANKS)[None, :]


@triton.jit
def _expand(acc: tl.tensor, b: tl.tensor, shrunk: tl.tensor) -> tl.tensor:
    """acc + b shrunk, as a batch of each warp's 16 rows, for which Triton uses `mma`.

    A `wgmma` would reuse the GEMM's shared memory with another swizzle. Where that GEMM's loop is unrolled, ptxas 12.8
    can then take the descriptor from the wrong register, and the kernel faults.
    """
    if b.dtype == tl.float32:
        result = tl.dot(b, shrunk, acc, input_precision="ieee")
    else:
        BATCH: tl.constexpr = acc.shape[0] // 16
        shrunk = tl.broadcast_to(shrunk[None], BATCH, shrunk.shape[0], shrunk.shape[1])
        result = tl.dot(b.reshape(BATCH, 16, b.shape[1]), shrunk, acc.reshape(BATCH, 16, acc.shape[1]))
    return result.reshape(acc.shape)


@triton.jit(do_not_specialize=["num_rows", "module"])
def _grouped_shrink(
    x_ptr: tl.tensor, shrunk_ptr: tl.tensor, max_rank: tl.int32, lists_ptr: tl.tensor, counts_ptr: tl.tensor,
    num_rows: tl.int32, adapter_slots_ptr: tl.tensor, table_ptr: tl.tensor, module: tl.int32, CONFIG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """x -> shrunk [assignments, max_rank sections], scaled. A tile's thread blocks take its adapters in turn."""
    wait(PDL)
    release(PDL)
    tile = find_tile(lists_ptr, counts_ptr, num_rows, tl.program_id(0), CONFIG.experts, CONFIG.block_t)
    adapter_slots = tl.load(adapter_slots_ptr + tile.assignments // CONFIG.top_k, tile.mask, 0)
    x_ptrs, adapter_slot = _input_rows(x_ptr, tile, CONFIG), 0
    for _ in range(1 + tl.program_id(1)):
        adapter_slot = _next_slot(adapter_slots, adapter_slot)
    while adapter_slot < _NO_SLOT:
        entry, own = table_entry(table_ptr, adapter_slot, module, CONFIG.modules), adapter_slots == adapter_slot
        for first_rank in range(0, highest_rank(entry, CONFIG), _RANKS):
            a_ptrs, a_mask, scale = rows_of_a(entry, tile.expert, first_rank, _RANKS, x_ptr.dtype.element_ty, CONFIG)
            total = tl.zeros((own.shape[0], scale.shape[0]), tl.float32)
            for first in range(0, CONFIG.depth, CONFIG.block_k):
                x = load_k(x_ptrs, own, first, CONFIG.block_k, CONFIG.depth)
                a = load_k(a_ptrs, a_mask, first, CONFIG.block_k, CONFIG.depth)
                total = tl.dot(x, tl.trans(a), total, input_precision="ieee")
            tl.store(_shrunk_at(shrunk_ptr, tile, first_rank, max_rank, CONFIG), total * scale[None, :], own[:, None])
        for _ in range(tl.num_programs(1)):
            adapter_slot = _next_slot(adapter_slots, adapter_slot)


@triton.jit(do_not_specialize=["num_rows", "module"])
def _grouped_gemm(
    weight_ptr: tl.tensor, scales_ptr: tl.tensor, bias_ptr: tl.tensor, out_ptr: tl.tensor, x_ptr: tl.tensor,
    shrunk_ptr: tl.tensor, max_rank: tl.int32, lists_ptr: tl.tensor, counts_ptr: tl.tensor, num_rows: tl.int32,
    adapter_slots_ptr: tl.tensor, table_ptr: tl.tensor, module: tl.int32, CONFIG: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """x and shrunk -> out [assignments, width]. A thread block takes some rows of the weight for one tile."""
    release(PDL)
    block = tl.program_id(0)
    tile = find_tile(lists_ptr, counts_ptr, num_rows, tl.program_id(1), CONFIG.experts, CONFIG.block_t)
    if tile.expert < CONFIG.experts:
        adapter_slots = tl.load(adapter_slots_ptr + tile.assignments // CONFIG.top_k, tile.mask, 0)
        rows, x_ptrs = weight_rows(tile.expert, block, CONFIG), _input_rows(x_ptr, tile, CONFIG)
        acc, _ = multiply(weight_ptr, scales_ptr, rows, x_ptrs, tile.mask, None, None, CONFIG, PDL)
        wait(PDL)
        adapter_slot = _next_slot(adapter_slots, 0)
        while adapter_slot < _NO_SLOT:
            entry, own = table_entry(table_ptr, adapter_slot, module, CONFIG.modules), adapter_slots == adapter_slot
            gain = load_gain(entry, rows)
            for first_rank in tl.range(0, highest_rank(entry, CONFIG), _RANKS, num_stages=1):
                at = _shrunk_at(shrunk_ptr, tile, first_rank, max_rank, CONFIG)
                shrunk = tl.load(at, own[:, None], 0.0, cache_modifier=".cg")
                b = load_b(entry, rows, first_rank, _RANKS, shrunk.dtype, CONFIG)
                acc = _expand(acc, b, tl.trans(shrunk))
            acc *= tl.where(own[None, :], gain[:, None], 1.0)
            adapter_slot = _next_slot(adapter_slots, adapter_slot)
        out_ptrs = out_ptr + tile.assignments.to(tl.int64) * CONFIG.width
        store_product(acc, bias_ptr, rows, block, out_ptrs, tile.mask, CONFIG)
    elif block + tl.program_id(1) == 0:
        wait(PDL)


def grouped_gemm(
    batch: ForwardBatch, op: FusedMoe, inputs: Tensors, name: Projection, x: Tensor, buffers: Buffers, out: Tensor
) -> None:
    experts, num_rows = buffers.lists.shape
    chosen = tiling.grouped_tiling(len(out), experts)
    tile, tiles = getattr(chosen, name), tiling.max_tiles(len(out), experts, chosen.tokens)
    arguments = (
        x, buffers.shrunk, batch.max_rank, buffers.lists, buffers.counts, num_rows, batch.adapter_slots,
        batch.adapters.entries, op.first_module(name),
    )  # fmt: skip
    batch.launcher(
        _grouped_shrink, (tiles, chosen.lanes), *arguments,
        CONFIG=ProductConfig.of(op, batch, {name: inputs[name]}, name, x, chosen.tokens, chosen.shrink),
        num_warps=chosen.shrink.warps, num_stages=chosen.shrink.stages,
    )  # fmt: skip
    config = ProductConfig.of(op, batch, inputs, name, x, chosen.tokens, tile)
    batch.launcher(
        _grouped_gemm, (config.blocks(), tiles), *operands(inputs, name), out, *arguments, CONFIG=config,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
