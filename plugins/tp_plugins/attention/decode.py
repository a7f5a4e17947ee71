"""Attention for one query token a sequence, with split contexts (flash-decoding) and shared prefixes (cascades)."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_plugins import decode_items
from tp_plugins.attention.kernels import (
    NO_SCORE,
    AttentionConfig,
    attend,
    block_offset,
    empty_softmax,
    has_small_tiles,
    head_cache,
    with_sink,
)
from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Tensors
from tp_plugins.primitives import only_if, prefetch_bytes, release, wait

# Short contexts are prefetched into L2 before the queries exist. Long ones would only delay the GEMM that makes those.
_PREFETCH_BYTES, _PREFETCH_BLOCKS, _SHORT_CONTEXT = 1 << 25, 8, tl.constexpr(1024)
_LONG_ITEM = tl.constexpr(8)  # KV blocks
_MERGE = 8  # partials in flight
_PARTIAL_VALUES = 4096  # of one partial in a thread block. For wide heads, twice that is in flight.
_LENGTH, _TABLE, _BEGIN, _END, _SPLIT, _SPLITS, _NUM_MEMBERS, _MEMBERS = map(
    tl.constexpr, range(decode_items.MEMBERS + 1)
)
_ROW, _POSITION, _PARTIAL, _FIRST_PARTIAL, _NUM_PARTIALS = map(tl.constexpr, range(decode_items.MEMBER_FIELDS))
_ITEM_FIELDS, _MEMBER_FIELDS = tl.constexpr(decode_items.ITEM_FIELDS), tl.constexpr(decode_items.MEMBER_FIELDS)


@triton.jit
def _merge_splits(
    partials_ptr: tl.tensor, log_sums_ptr: tl.tensor, out_ptr: tl.tensor, splits: tl.tensor, columns: tl.tensor,
    sinks_ptr: tl.tensor, kv_head: tl.tensor, CONFIG: tl.constexpr, BG: tl.constexpr, MERGE: tl.constexpr,
) -> None:  # fmt: skip
    """Merge some columns of the partials of one KV head's queries."""
    g, d = tl.arange(0, BG)[:, None], columns[None, :]
    inside = (g < CONFIG.group) & (d < CONFIG.head_dim)
    total, weight = tl.zeros(inside.shape, tl.float32), tl.zeros(g.shape, tl.float32)
    top = tl.full(g.shape, NO_SCORE, tl.float32)
    for first in range(0, splits, MERGE):
        log_sums, partials, new_top = (), (), top
        for s in tl.static_range(MERGE):
            index, there = (first + s) * (CONFIG.kv_heads * CONFIG.group) + g, first + s < splits
            log_sum = tl.load(log_sums_ptr + index, only_if(g < CONFIG.group, there), NO_SCORE, cache_modifier=".cg")
            at = partials_ptr + index * CONFIG.head_dim + d
            log_sums += (log_sum,)  # type: ignore[assignment]
            partials += (tl.load(at, only_if(inside, there), 0.0, cache_modifier=".cg"),)  # type: ignore[assignment]
        for s in tl.static_range(MERGE):
            new_top = tl.maximum(new_top, log_sums[s])
        fade = tl.exp2(top - new_top)
        total, weight, top = total * fade, weight * fade, new_top
        for s in tl.static_range(MERGE):
            share = tl.exp2(log_sums[s] - top)
            total, weight = total + partials[s] * share, weight + share
    weight = with_sink(weight, top, sinks_ptr, kv_head * CONFIG.group + g, g < CONFIG.group)
    tl.store(out_ptr + g * CONFIG.head_dim + d, total / weight, inside)


@triton.jit(do_not_specialize=["prefetch_blocks"], do_not_specialize_on_alignment=["block_table_ptr"])
def _decode(
    q_ptr: tl.tensor, key_cache_ptr: tl.tensor, value_cache_ptr: tl.tensor, out_ptr: tl.tensor, partials_ptr: tl.tensor,
    log_sums_ptr: tl.tensor, items_ptr: tl.tensor, block_table_ptr: tl.tensor, counters_ptr: tl.tensor,
    sinks_ptr: tl.tensor, prefetch_blocks: tl.int32, CONFIG: tl.constexpr, BG: tl.constexpr, PARTS: tl.constexpr,
    MERGE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A thread block takes one KV head over one item's KV blocks, with that head's queries of each member as its rows.

    The item that gives a sequence's last partial merges them, which saves a second kernel. For many wide
    heads, PARTS thread blocks each compute all the scores and sum some columns of the values.
    """
    D: tl.constexpr = CONFIG.head_dim
    HEADS: tl.constexpr = CONFIG.kv_heads * CONFIG.group
    COLUMNS: tl.constexpr = CONFIG.padded_dim // PARTS
    kv_head, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    item = items_ptr + tl.program_id(1) * _ITEM_FIELDS
    length, table, num_members = tl.load(item + _LENGTH), tl.load(item + _TABLE), tl.load(item + _NUM_MEMBERS)
    begin, end = tl.load(item + _BEGIN), tl.load(item + _END)
    split, splits = tl.load(item + _SPLIT), tl.load(item + _SPLITS)
    if length > 0:
        cache = head_cache(key_cache_ptr, value_cache_ptr, block_table_ptr + table, kv_head, CONFIG)
        if CONFIG.window > 0:
            begin = tl.minimum(tl.maximum(begin, tl.maximum(length - CONFIG.window, 0) // CONFIG.block_size), end)
        first_block, end_block = begin + (end - begin) * split // splits, begin + (end - begin) * (split + 1) // splits
        # The next GEMM prefetches its weights once it is released, and a long read would push them out of L2 again.
        long = end_block - first_block > _LONG_ITEM
        if not long:
            release(PDL)
        prefetched = tl.where((length <= _SHORT_CONTEXT) & (part == 0), prefetch_blocks, 0)
        for block in range(first_block, tl.minimum(end_block, first_block + prefetched)):
            offset = block_offset(cache, block, CONFIG)
            size = tl.minimum(length - block * CONFIG.block_size, CONFIG.block_size) * D
            size *= key_cache_ptr.dtype.element_ty.primitive_bitwidth // 8
            prefetch_bytes(cache.k + offset, size, PDL)
            prefetch_bytes(cache.v + offset, size, PDL)
        r, d = tl.arange(0, max(BG, 16)), tl.arange(0, tl.constexpr(CONFIG.padded_dim))
        members, columns = item + _MEMBERS, part * COLUMNS + tl.arange(0, COLUMNS)
        member, head = members + r // BG * _MEMBER_FIELDS, kv_head * CONFIG.group + r % BG
        used = (r // BG < num_members) & (r % BG < CONFIG.group)
        mask = used[:, None] & (columns[None, :] < D)
        at = (tl.load(member + _ROW, used, 0) * HEADS + head)[:, None] * D
        positions, partial = tl.load(member + _POSITION, used, 0), tl.load(member + _PARTIAL, used, 0)
        whole = tl.load(members + _NUM_PARTIALS) == 1
        wait(PDL)
        q = tl.load(q_ptr + (at + d[None, :]), used[:, None] & (d[None, :] < D), 0.0)
        softmax = empty_softmax(q.shape[0], COLUMNS)
        total, top, weight = attend(q, softmax, cache, first_block, end_block, positions, length, columns, CONFIG, True)
        if long:
            release(PDL)
        weight = tl.maximum(weight, 1e-30)
        if whole:
            if sinks_ptr is not None:
                weight = with_sink(weight, top, sinks_ptr, head, used)
            tl.store(out_ptr + (at + columns[None, :]), total / weight[:, None], mask)
        else:
            own = (partial * HEADS + head)[:, None] * D + columns[None, :]
            tl.store(partials_ptr + own, total / weight[:, None], mask)
            tl.store(log_sums_ptr + partial * HEADS + head, top + tl.log2(weight), used)
            tl.debug_barrier()
            for index in range(num_members):
                record = members + index * _MEMBER_FIELDS
                row, first = tl.load(record + _ROW), tl.load(record + _FIRST_PARTIAL)
                count = tl.load(record + _NUM_PARTIALS)
                counter = counters_ptr + first * (CONFIG.kv_heads * PARTS) + tl.program_id(0)
                if tl.atomic_add(counter, 1, sem="acq_rel") == count - 1:
                    tl.store(counter, 0)
                    source, target = first * HEADS + kv_head * CONFIG.group, row * HEADS + kv_head * CONFIG.group
                    _merge_splits(
                        partials_ptr + source * D, log_sums_ptr + source, out_ptr + target * D, count, columns,
                        sinks_ptr, kv_head, CONFIG, BG, MERGE,
                    )  # fmt: skip
    elif tl.program_id(1) == 0:
        release(PDL)
        wait(PDL)


def decode(batch: ForwardBatch, inputs: Tensors, out: Tensor, workspace: Tensor, config: AttentionConfig) -> None:
    q, keys, items = inputs["q"], inputs["keys"], len(batch.decodes)
    if not items:
        return
    usual_items = min(items, len(q) + decode_items.MAX_SPLITS)  # a graph has room for more
    prefetch_blocks = min(_PREFETCH_BLOCKS, _PREFETCH_BYTES // (2 * keys[0].nbytes * usual_items))
    scratch = workspace.view(torch.float32)
    log_sums = scratch[decode_items.MAX_MEMBERS * items * q.shape[1] :]
    rows = triton.next_power_of_2(config.group)
    # Each part needs counters. It takes those of the members for which such a group leaves no room.
    spare = decode_items.MAX_MEMBERS // decode_items.max_members(config.group)
    parts = max(1, min(spare, rows * config.padded_dim // _PARTIAL_VALUES))
    merge = _MERGE
    if config.padded_dim > 128:
        merge = max(1, min(merge, 2 * _PARTIAL_VALUES * parts // (rows * config.padded_dim)))
    if parts > 1 and has_small_tiles(inputs):  # a part of the values leaves shared memory for more keys
        config = config._replace(tile_keys=min(config.block_size, 2 * config.tile_keys))
    # An item's span assumes 4 thread blocks an SM, which heads of 256 would miss by a few registers.
    registers = {"maxnreg": 128} if config.padded_dim == 256 else {}
    batch.launcher(
        _decode, (config.kv_heads * parts, items), q, keys, inputs["values"], out, scratch, log_sums,
        batch.decodes, batch.block_table, batch.counters, inputs.get("sinks"), prefetch_blocks,
        CONFIG=config, BG=rows, PARTS=parts, MERGE=merge,
        num_warps=4, num_stages=3 if has_small_tiles(inputs) else 1, **registers,
    )  # fmt: skip
