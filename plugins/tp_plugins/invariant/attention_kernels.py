"""One attention kernel for prefill and decode, so that both sum in the same order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.attention.kernels import (
    AttentionConfig,
    attend,
    block_offset,
    empty_softmax,
    has_small_tiles,
    head_cache,
    with_sink,
)
from tp_plugins.batch import BLOCK_SIZE, ForwardBatch
from tp_plugins.contract import Tensors
from tp_plugins.invariant import metadata
from tp_plugins.primitives import prefetch_bytes, release, wait

_PREFETCH_BYTES, _PREFETCH_BLOCKS = 1 << 25, 8  # into L2, before the queries exist
_SEGMENT_BLOCKS = tl.constexpr(metadata.SEGMENT // BLOCK_SIZE)
_ROW, _COUNT, _POSITION, _TABLE, _BEGIN, _END, _PARTIAL, _FIRST_PARTIAL, _NUM_PARTIALS, _ITEM_FIELDS = map(
    tl.constexpr, range(metadata.ITEM_FIELDS + 1)
)


@triton.jit
def _merge(earlier: tl.tuple, later: tl.tuple) -> tuple[tl.tensor, ...]:
    """Two softmaxes as one. If a query saw no key in one of them, it gets the other exactly."""
    total0, top0, weight0 = earlier
    total1, top1, weight1 = later
    top = tl.maximum(top0, top1)
    share0, share1 = tl.exp2(top0 - top), tl.exp2(top1 - top)
    return total0 * share0[:, None] + total1 * share1[:, None], top, weight0 * share0 + weight1 * share1


@triton.jit(do_not_specialize=["prefetch_blocks"], do_not_specialize_on_alignment=["block_table_ptr"])
def _segmented_attention(
    q_ptr: tl.tensor, key_cache_ptr: tl.tensor, value_cache_ptr: tl.tensor, out_ptr: tl.tensor, totals_ptr: tl.tensor,
    scalars_ptr: tl.tensor, items_ptr: tl.tensor, block_table_ptr: tl.tensor, counters_ptr: tl.tensor,
    sinks_ptr: tl.tensor, prefetch_blocks: tl.int32, CONFIG: tl.constexpr, BG: tl.constexpr, ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A thread block takes one KV head of one item, with that head's queries of each token as its rows.

    Partial results are totals [partials, heads, head_dim] and scalars [partials, heads, 2]. The item that stores a
    sequence's last one merges them all.
    """
    D: tl.constexpr = CONFIG.head_dim
    HEADS: tl.constexpr = CONFIG.kv_heads * CONFIG.group
    kv_head, item = tl.program_id(0) % CONFIG.kv_heads, items_ptr + tl.program_id(0) // CONFIG.kv_heads * _ITEM_FIELDS
    row, count, position = tl.load(item + _ROW), tl.load(item + _COUNT), tl.load(item + _POSITION)
    table, begin, end = tl.load(item + _TABLE), tl.load(item + _BEGIN), tl.load(item + _END)
    partial, num_partials = tl.load(item + _PARTIAL), tl.load(item + _NUM_PARTIALS)
    if count > 0:
        cache = head_cache(key_cache_ptr, value_cache_ptr, block_table_ptr + table, kv_head, CONFIG)
        length, first_block = position + count, begin * _SEGMENT_BLOCKS
        end_block = tl.cdiv(length, CONFIG.block_size)
        if CONFIG.window > 0:
            first_block = tl.maximum(first_block, tl.maximum(position + 1 - CONFIG.window, 0) // CONFIG.block_size)
        # The next GEMM prefetches its weights once it is released, and a long read would push them out of L2 again.
        long = end - begin > 1
        if not long:
            release(PDL)
            for block in range(first_block, tl.minimum(end_block, first_block + prefetch_blocks)):
                offset = block_offset(cache, block, CONFIG)
                size = tl.minimum(length - block * CONFIG.block_size, CONFIG.block_size) * D
                size *= key_cache_ptr.dtype.element_ty.primitive_bitwidth // 8
                prefetch_bytes(cache.k + offset, size, PDL)
                prefetch_bytes(cache.v + offset, size, PDL)
        r, d = tl.arange(0, ROWS), tl.arange(0, tl.constexpr(CONFIG.padded_dim))
        head, used = kv_head * CONFIG.group + r % BG, (r // BG < count) & (r % BG < CONFIG.group)
        at, mask = ((row + r // BG) * HEADS + head)[:, None] * D + d[None, :], used[:, None] & (d[None, :] < D)
        wait(PDL)
        q = tl.load(q_ptr + at, mask, 0.0)
        merged = empty_softmax(ROWS, CONFIG.padded_dim)
        for segment in range(begin, end):
            start = tl.maximum(segment * _SEGMENT_BLOCKS, first_block)
            stop = tl.minimum((segment + 1) * _SEGMENT_BLOCKS, end_block)
            total, top, weight = attend(
                q, empty_softmax(ROWS, CONFIG.padded_dim), cache, start, stop, position + r // BG, length, d, CONFIG,
                True,
            )  # fmt: skip
            if num_partials > 0:
                own = (partial + segment - begin) * HEADS + head
                tl.store(totals_ptr + (own[:, None] * D + d[None, :]), total, mask)
                tl.store(scalars_ptr + 2 * own, top, used)
                tl.store(scalars_ptr + 2 * own + 1, weight, used)
            merged = _merge(merged, (total, top, weight))
        if long:
            release(PDL)
        if num_partials == 0:
            _finish(merged, out_ptr + at, mask, sinks_ptr, head, used)
        else:
            tl.debug_barrier()
            first = tl.load(item + _FIRST_PARTIAL)
            counter = counters_ptr + first * CONFIG.kv_heads + kv_head
            if tl.atomic_add(counter, end - begin, sem="acq_rel") + end - begin == num_partials:
                tl.store(counter, 0)
                _merge_partials(
                    totals_ptr + first * (HEADS * D), scalars_ptr + first * (2 * HEADS), num_partials,
                    out_ptr + row * (HEADS * D), sinks_ptr, kv_head, CONFIG, BG,
                )  # fmt: skip
    elif tl.program_id(0) == 0:
        release(PDL)
        wait(PDL)


@triton.jit
def _merge_partials(
    totals_ptr: tl.tensor, scalars_ptr: tl.tensor, count: tl.tensor, out_ptr: tl.tensor, sinks_ptr: tl.tensor,
    kv_head: tl.tensor, CONFIG: tl.constexpr, BG: tl.constexpr,
) -> None:  # fmt: skip
    """Those of one token's queries of one KV head. The steps are those of an item that has all the segments."""
    D: tl.constexpr = CONFIG.head_dim
    g, d = tl.arange(0, BG), tl.arange(0, tl.constexpr(CONFIG.padded_dim))
    head, used = kv_head * CONFIG.group + g, g < CONFIG.group
    mask = used[:, None] & (d[None, :] < D)
    merged = empty_softmax(BG, CONFIG.padded_dim)
    for index in tl.range(0, count, num_stages=1, loop_unroll_factor=4):
        own = index * (CONFIG.kv_heads * CONFIG.group) + head
        total = tl.load(totals_ptr + (own[:, None] * D + d[None, :]), mask, 0.0, cache_modifier=".cg")
        top = tl.load(scalars_ptr + 2 * own, used, 0.0, cache_modifier=".cg")
        merged = _merge(merged, (total, top, tl.load(scalars_ptr + 2 * own + 1, used, 0.0, cache_modifier=".cg")))
    _finish(merged, out_ptr + (head[:, None] * D + d[None, :]), mask, sinks_ptr, head, used)


@triton.jit
def _finish(
    softmax: tl.tuple, out_ptrs: tl.tensor, mask: tl.tensor, sinks_ptr: tl.tensor, head: tl.tensor, used: tl.tensor
) -> None:
    total, top, weight = softmax
    tl.store(out_ptrs, total / with_sink(weight, top, sinks_ptr, head, used)[:, None], mask)


def segmented_attention(
    batch: ForwardBatch, inputs: Tensors, out: Tensor, workspace: Tensor, config: AttentionConfig
) -> None:
    q, keys, items = inputs["q"], inputs["keys"], len(batch.decodes)
    prefetch_blocks = min(_PREFETCH_BLOCKS, _PREFETCH_BYTES // (2 * keys[0].nbytes * (len(q) + 32)))
    scratch, group = workspace.view(torch.float32), triton.next_power_of_2(config.group)
    # Left alone, the compiler takes so many for the merge that an SM holds 2 thread blocks, and a wave assumes 4.
    registers = {"maxnreg": 128} if group <= 16 and config.padded_dim * q.element_size() <= 256 else {}
    batch.launcher(
        _segmented_attention, (config.kv_heads * items,), q, keys, inputs["values"], out, scratch,
        scratch[metadata.MAX_PARTIALS * q.shape[1] :], batch.decodes, batch.block_table, batch.counters,
        inputs.get("sinks"), prefetch_blocks, CONFIG=config, BG=group,
        ROWS=group * metadata.tokens_per_item(config.group), num_warps=4,
        num_stages=3 if has_small_tiles(inputs) else 1, **registers,
    )  # fmt: skip
