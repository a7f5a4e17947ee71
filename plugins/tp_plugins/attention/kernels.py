"""Flash attention over cache pages: one kernel for single tokens and one for runs of them."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import BLOCK_SIZE, QUERY_BLOCK, ForwardBatch
from tp_plugins.contract import Tensors
from tp_plugins.primitives import only_if, prefetch_bytes, release, wait

_EARLY_BYTES = 1 << 25  # of the cache, asked for before the queries exist; L2 holds that much
_NOTHING = tl.constexpr(-1e30)  # finite, so that a row which sees no key in a page gives no NaN


@triton.jit
def _attend(
    q: tl.tensor, state: tl.tuple, cache: tl.tuple, first_page: tl.tensor, end_page: tl.tensor,
    positions: tl.tensor, length: tl.tensor, SHAPE: tl.constexpr, MASKED: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Fold a range of pages into the running (sum of values, largest score, sum of weights) of each query."""
    KV_HEADS: tl.constexpr = SHAPE[0]
    D: tl.constexpr = SHAPE[1]
    BLOCK_SIZE: tl.constexpr = SHAPE[2]
    WINDOW: tl.constexpr = SHAPE[3]
    SCALE: tl.constexpr = SHAPE[4]
    total, top, weight = state
    keys, values, blocks, head = cache
    p, d = tl.arange(0, BLOCK_SIZE), tl.arange(0, q.shape[1])
    for page in range(first_page, end_page):
        offset = (tl.load(blocks + page).to(tl.int64) * KV_HEADS + head) * (BLOCK_SIZE * D) + (
            p[:, None] * D + d[None, :]
        )
        seen = page * BLOCK_SIZE + p
        if MASKED or q.shape[1] != D:
            written = (seen[:, None] < length) & (d[None, :] < D)
            k, v = tl.load(keys + offset, written, 0.0), tl.load(values + offset, written, 0.0)
        else:
            k, v = tl.load(keys + offset), tl.load(values + offset)
        score = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee")
        if MASKED:
            visible = seen[None, :] <= positions[:, None]
            if WINDOW > 0:
                visible &= seen[None, :] > positions[:, None] - WINDOW
            score = tl.where(visible, score, -float("inf"))
        new_top = tl.maximum(top, tl.max(score, 1) * SCALE)
        share, fade = tl.exp2(score * SCALE - new_top[:, None]), tl.exp2(top - new_top)
        total = tl.dot(share.to(q.dtype), v.to(q.dtype), total * fade[:, None], input_precision="ieee")
        weight = weight * fade + tl.sum(share, 1)
        top = new_top
    return total, top, weight


@triton.jit
def _empty_state(ROWS: tl.constexpr, BD: tl.constexpr) -> tuple[tl.tensor, ...]:
    return tl.zeros((ROWS, BD), tl.float32), tl.full((ROWS,), _NOTHING, tl.float32), tl.zeros((ROWS,), tl.float32)


@triton.jit
def _combine(
    partials: tl.tensor, log_sums: tl.tensor, out: tl.tensor, splits: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, BG: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    """Merge the splits of one KV head's queries, eight at a time. Each thread keeps to its own elements."""
    at = tl.arange(0, BG * BD)
    g, d = at // BD, at % BD
    inside = (g < GROUP) & (d < D)
    total, weight = tl.zeros(at.shape, tl.float32), tl.zeros(at.shape, tl.float32)
    top = tl.full(at.shape, _NOTHING, tl.float32)
    for first in range(0, splits, 8):
        loaded = ()
        for s in tl.static_range(8):
            index, there = (first + s) * HEADS + g, only_if(inside, first + s < splits)
            log_sum = tl.load(log_sums + index, there, -float("inf"), cache_modifier=".cg")
            loaded += ((log_sum, tl.load(partials + index * D + d, there, 0.0, cache_modifier=".cg")),)  # type: ignore[assignment]
        for s in tl.static_range(8):
            new_top = tl.maximum(top, loaded[s][0])
            share, fade = tl.exp2(loaded[s][0] - new_top), tl.exp2(top - new_top)
            total, weight, top = total * fade + loaded[s][1] * share, weight * fade + share, new_top
    tl.store(out + g * D + d, total / tl.maximum(weight, 1e-30), inside)


@triton.jit(do_not_specialize=["early"])
def _decode(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, out: tl.tensor, partials: tl.tensor, log_sums: tl.tensor,
    items: tl.tensor, blocks: tl.tensor, counters: tl.tensor, early: tl.int32,
    SHAPE: tl.constexpr, GROUP: tl.constexpr, BG: tl.constexpr, BD: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A block takes one KV head with all its queries, and one split of one context.

    The split that ends last merges the others, which saves a second kernel. The first `early` pages are asked for
    before the queries exist.
    """
    KV_HEADS: tl.constexpr = SHAPE[0]
    D: tl.constexpr = SHAPE[1]
    BLOCK_SIZE: tl.constexpr = SHAPE[2]
    WINDOW: tl.constexpr = SHAPE[3]
    HEADS: tl.constexpr = KV_HEADS * GROUP
    ROWS: tl.constexpr = max(BG, 16)
    release(PDL)
    head, item = tl.program_id(0), tl.program_id(1)
    row, length, table = tl.load(items + item * 8), tl.load(items + item * 8 + 1), tl.load(items + item * 8 + 2)
    split, splits = tl.load(items + item * 8 + 3), tl.load(items + item * 8 + 4)
    if length > 0:
        oldest = tl.maximum(length - WINDOW, 0) // BLOCK_SIZE if WINDOW > 0 else 0
        pages = tl.cdiv(length, BLOCK_SIZE) - oldest
        first_page, end_page = oldest + pages * split // splits, oldest + pages * (split + 1) // splits
        size: tl.constexpr = D * keys.dtype.element_ty.primitive_bitwidth // 8
        for page in range(first_page, tl.minimum(end_page, first_page + early)):
            offset = (tl.load(blocks + table + page).to(tl.int64) * KV_HEADS + head) * (BLOCK_SIZE * D)
            prefetch_bytes(keys + offset, tl.minimum(length - page * BLOCK_SIZE, BLOCK_SIZE) * size, PDL)
            prefetch_bytes(values + offset, tl.minimum(length - page * BLOCK_SIZE, BLOCK_SIZE) * size, PDL)
        wait(PDL)
        g, d = tl.arange(0, ROWS), tl.arange(0, BD)
        mask = (g[:, None] < GROUP) & (d[None, :] < D)
        first_query = (row.to(tl.int64) * HEADS + head * GROUP) * D
        q = tl.load(queries + first_query + g[:, None] * D + d[None, :], mask, 0.0)
        total, top, weight = _attend(
            q, _empty_state(ROWS, BD), (keys, values, blocks + table, head),
            first_page, end_page, tl.zeros((ROWS,), tl.int32) + length - 1, length, SHAPE, True,
        )  # fmt: skip
        weight = tl.maximum(weight, 1e-30)
        result = total / weight[:, None]
        if splits == 1:
            tl.store(out + first_query + g[:, None] * D + d[None, :], result, mask)
        else:
            index = item * HEADS + head * GROUP + g
            tl.store(partials + index[:, None] * D + d[None, :], result, mask)
            tl.store(log_sums + index, top + tl.log2(weight), g < GROUP)
            tl.debug_barrier()
            counter = counters + (item - split) * KV_HEADS + head
            if tl.atomic_add(counter, 1, sem="acq_rel") == splits - 1:
                tl.store(counter, 0)
                first = (item - split) * HEADS + head * GROUP
                _combine(partials + first * D, log_sums + first, out + first_query, splits, HEADS, GROUP, D, BG, BD)
    elif item == 0:
        wait(PDL)


@triton.jit
def _prefill(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, out: tl.tensor, items: tl.tensor, blocks: tl.tensor,
    SHAPE: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, BD: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A block takes ROWS queries of one head. Pages that all of them see whole go through without masks."""
    D: tl.constexpr = SHAPE[1]
    BLOCK_SIZE: tl.constexpr = SHAPE[2]
    WINDOW: tl.constexpr = SHAPE[3]
    release(PDL)
    head, item = tl.program_id(0), items + tl.program_id(1) * 4
    first, count, start, table = tl.load(item), tl.load(item + 1), tl.load(item + 2), tl.load(item + 3)
    if count > 0 or tl.program_id(1) == 0:
        wait(PDL)
    if count > 0:
        t, d = tl.arange(0, ROWS), tl.arange(0, BD)
        offset = ((first + t).to(tl.int64)[:, None] * (SHAPE[0] * GROUP) + head) * D + d[None, :]
        mask = (t[:, None] < count) & (d[None, :] < D)
        q = tl.load(queries + offset, mask, 0.0)
        cache, length = (keys, values, blocks + table, head // GROUP), start + count
        state = _empty_state(ROWS, BD)
        if WINDOW > 0:
            masked_from = tl.maximum(start + 1 - WINDOW, 0) // BLOCK_SIZE
        else:
            masked_from = start // BLOCK_SIZE
            state = _attend(q, state, cache, 0, masked_from, start + t, length, SHAPE, False)
        total, _, weight = _attend(
            q, state, cache, masked_from, tl.cdiv(length, BLOCK_SIZE), start + t, length, SHAPE, True
        )
        tl.store(out + offset, total / tl.maximum(weight, 1e-30)[:, None], mask)


def _constants(inputs: Tensors, window: int) -> dict[str, object]:
    _, kv_heads, _, head_dim = inputs["keys"].shape
    return {
        "SHAPE": (kv_heads, head_dim, BLOCK_SIZE, window, math.log2(math.e) / math.sqrt(head_dim)),
        "GROUP": inputs["q"].shape[1] // (kv_heads * head_dim),
        "BD": max(16, triton.next_power_of_2(head_dim)),
    }


def _stages(inputs: Tensors) -> int:
    """Pages in flight. Wide heads and float32 leave shared memory for one."""
    return 4 if inputs["keys"].shape[3] * inputs["q"].element_size() <= 256 else 1


def decode(batch: ForwardBatch, inputs: Tensors, out: Tensor, workspace: Tensor, window: int) -> None:
    q, keys, items = inputs["q"], inputs["keys"], len(batch.decodes)
    if not items:
        return
    early = min(8, _EARLY_BYTES // (2 * keys[0].nbytes * items))
    scratch, constants = workspace.view(torch.float32), _constants(inputs, window)
    batch.launcher(
        _decode, (keys.shape[1], items), q, keys, inputs["values"], out, scratch, scratch[items * q.shape[1] :],
        batch.decodes, batch.block_table, batch.counters, early,
        **constants, BG=triton.next_power_of_2(constants["GROUP"]), num_warps=4, num_stages=min(3, _stages(inputs)),
    )  # fmt: skip


def prefill(batch: ForwardBatch, inputs: Tensors, out: Tensor, window: int) -> None:
    q, keys = inputs["q"], inputs["keys"]
    batch.launcher(
        _prefill, (q.shape[1] // keys.shape[3], len(batch.prefills)), q, keys, inputs["values"], out,
        batch.prefills, batch.block_table,
        **_constants(inputs, window), ROWS=QUERY_BLOCK, num_warps=4, num_stages=_stages(inputs),
    )  # fmt: skip
