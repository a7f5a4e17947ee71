"""Attention for one query token a sequence, with long contexts split over the SMs (flash-decoding)."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.attention.kernels import NO_SCORE, AttentionConfig, attend, empty_softmax, has_small_tiles, head_cache
from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Tensors
from tp_plugins.primitives import only_if, prefetch_bytes, release, wait

_PREFETCH_BYTES = 1 << 25  # of the KV cache, prefetched before the queries exist; L2 holds that much
_PREFETCH_BLOCKS = 8
_MERGE, _STAGES, _WARPS = 8, 3, 4


@triton.jit
def _merge_splits(
    partials_ptr: tl.tensor, log_sums_ptr: tl.tensor, out_ptr: tl.tensor, splits: tl.tensor,
    CONFIG: tl.constexpr, BG: tl.constexpr, MERGE: tl.constexpr,
) -> None:  # fmt: skip
    """Merge the splits of one KV head's queries, MERGE at a time. Each thread keeps to its own elements."""
    at = tl.arange(0, BG * CONFIG.padded_dim)
    g, d = at // CONFIG.padded_dim, at % CONFIG.padded_dim
    inside = (g < CONFIG.group) & (d < CONFIG.head_dim)
    total, weight = tl.zeros(at.shape, tl.float32), tl.zeros(at.shape, tl.float32)
    top = tl.full(at.shape, NO_SCORE, tl.float32)
    for first in range(0, splits, MERGE):
        loaded = ()
        for s in tl.static_range(MERGE):
            index, there = (first + s) * (CONFIG.kv_heads * CONFIG.group) + g, only_if(inside, first + s < splits)
            log_sum = tl.load(log_sums_ptr + index, there, -float("inf"), cache_modifier=".cg")
            partial = tl.load(partials_ptr + index * CONFIG.head_dim + d, there, 0.0, cache_modifier=".cg")
            loaded += ((log_sum, partial),)  # type: ignore[assignment]
        for s in tl.static_range(MERGE):
            log_sum, partial = loaded[s]
            new_top = tl.maximum(top, log_sum)
            share, fade = tl.exp2(log_sum - new_top), tl.exp2(top - new_top)
            total, weight, top = total * fade + partial * share, weight * fade + share, new_top
    tl.store(out_ptr + g * CONFIG.head_dim + d, total / tl.maximum(weight, 1e-30), inside)


@triton.jit(do_not_specialize=["prefetch_blocks"])
def _decode(
    q_ptr: tl.tensor, key_cache_ptr: tl.tensor, value_cache_ptr: tl.tensor, out_ptr: tl.tensor, partials_ptr: tl.tensor,
    log_sums_ptr: tl.tensor, items_ptr: tl.tensor, block_table_ptr: tl.tensor, counters_ptr: tl.tensor,
    prefetch_blocks: tl.int32, CONFIG: tl.constexpr, BG: tl.constexpr, MERGE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A thread block takes one KV head with all its queries, and one split of one context.

    The split that ends last merges the others, which saves a second kernel.
    """
    D: tl.constexpr = CONFIG.head_dim
    HEADS: tl.constexpr = CONFIG.kv_heads * CONFIG.group
    ROWS: tl.constexpr = max(BG, 16)
    release(PDL)
    kv_head, item = tl.program_id(0), tl.program_id(1)
    row, length, table = (
        tl.load(items_ptr + item * 8),
        tl.load(items_ptr + item * 8 + 1),
        tl.load(items_ptr + item * 8 + 2),
    )
    split, splits = tl.load(items_ptr + item * 8 + 3), tl.load(items_ptr + item * 8 + 4)
    if length > 0:
        cache = head_cache(key_cache_ptr, value_cache_ptr, block_table_ptr + table, kv_head, CONFIG)
        oldest = tl.maximum(length - CONFIG.window, 0) // CONFIG.block_size if CONFIG.window > 0 else 0
        count = tl.cdiv(length, CONFIG.block_size) - oldest
        first_block, end_block = oldest + count * split // splits, oldest + count * (split + 1) // splits
        for block in range(first_block, tl.minimum(end_block, first_block + prefetch_blocks)):
            offset = tl.load(cache.block_table + block).to(tl.int64) * CONFIG.block_stride
            size = tl.minimum(length - block * CONFIG.block_size, CONFIG.block_size) * D
            size *= key_cache_ptr.dtype.element_ty.primitive_bitwidth // 8
            prefetch_bytes(cache.k + offset, size, PDL)
            prefetch_bytes(cache.v + offset, size, PDL)
        wait(PDL)
        g, d = tl.arange(0, ROWS), tl.arange(0, tl.constexpr(CONFIG.padded_dim))
        mask = (g[:, None] < CONFIG.group) & (d[None, :] < D)
        first_query = (row.to(tl.int64) * HEADS + kv_head * CONFIG.group) * D
        q = tl.load(q_ptr + first_query + g[:, None] * D + d[None, :], mask, 0.0)
        positions = tl.zeros((ROWS,), tl.int32) + length - 1
        total, top, weight = attend(q, empty_softmax(q), cache, first_block, end_block, positions, length, CONFIG, True)
        weight = tl.maximum(weight, 1e-30)
        result = total / weight[:, None]
        if splits == 1:
            tl.store(out_ptr + first_query + g[:, None] * D + d[None, :], result, mask)
        else:
            index = item * HEADS + kv_head * CONFIG.group + g
            tl.store(partials_ptr + index[:, None] * D + d[None, :], result, mask)
            tl.store(log_sums_ptr + index, top + tl.log2(weight), g < CONFIG.group)
            tl.debug_barrier()
            counter = counters_ptr + (item - split) * CONFIG.kv_heads + kv_head
            if tl.atomic_add(counter, 1, sem="acq_rel") == splits - 1:
                tl.store(counter, 0)
                first = (item - split) * HEADS + kv_head * CONFIG.group
                _merge_splits(
                    partials_ptr + first * D, log_sums_ptr + first, out_ptr + first_query, splits, CONFIG, BG, MERGE
                )
    elif item == 0:
        wait(PDL)


def decode(batch: ForwardBatch, inputs: Tensors, out: Tensor, workspace: Tensor, window: int) -> None:
    q, keys, items = inputs["q"], inputs["keys"], len(batch.decodes)
    if not items:
        return
    prefetch_blocks = min(_PREFETCH_BLOCKS, _PREFETCH_BYTES // (2 * keys[0].nbytes * items))
    scratch, config = workspace.view(torch.float32), AttentionConfig.of(inputs, window)
    batch.launcher(
        _decode, (config.kv_heads, items), q, keys, inputs["values"], out, scratch, scratch[items * q.shape[1] :],
        batch.decodes, batch.block_table, batch.counters, prefetch_blocks,
        CONFIG=config, BG=triton.next_power_of_2(config.group), MERGE=_MERGE,
        num_warps=_WARPS, num_stages=_STAGES if has_small_tiles(inputs) else 1,
    )  # fmt: skip
