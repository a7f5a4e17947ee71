"""Flash attention's online softmax over the paged KV cache, which the decode and prefill kernels share."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from tp_plugins.attention import PagedAttention
from tp_plugins.batch import BLOCK_SIZE, ForwardBatch
from tp_plugins.contract import Tensors

NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row which sees no key in a KV block gives no NaN
LOG2_E = tl.constexpr(math.log2(math.e))
_TILE_BYTES = 16 << 10  # of keys, in one stage of the pipeline


class AttentionConfig(NamedTuple):
    """Compile-time constants."""

    kv_heads: int
    group: int  # query heads for each KV head
    head_dim: int
    padded_dim: int  # a power of two
    block_size: int
    block_stride: int  # elements from one KV block to the next
    table_stride: int  # words from one entry of a block table to the next
    tile_keys: int  # wide heads take a part of a KV block at a time, so that shared memory holds several tiles
    window: int
    scale: float

    @classmethod
    def of(cls, op: PagedAttention, batch: ForwardBatch, inputs: Tensors) -> "AttentionConfig":
        _, kv_heads, _, head_dim = inputs["keys"].shape
        padded_dim = max(16, triton.next_power_of_2(head_dim))
        return cls(
            kv_heads=kv_heads,
            group=inputs["q"].shape[1] // (kv_heads * head_dim),
            head_dim=head_dim,
            padded_dim=padded_dim,
            block_size=BLOCK_SIZE,
            block_stride=inputs["keys"].stride(0),
            table_stride=batch.table_stride,
            tile_keys=max(16, min(BLOCK_SIZE, _TILE_BYTES // (padded_dim * inputs["q"].element_size()))),
            window=op.window,
            scale=op.scale or head_dim**-0.5,
        )


class HeadCache(NamedTuple):
    """One KV head of one sequence."""

    k: tl.tensor
    v: tl.tensor
    block_table: tl.tensor


@triton.jit
def head_cache(
    key_cache_ptr: tl.tensor,
    value_cache_ptr: tl.tensor,
    block_table: tl.tensor,
    kv_head: tl.tensor,
    CONFIG: tl.constexpr,
) -> HeadCache:
    offset = kv_head * (CONFIG.block_size * CONFIG.head_dim)
    return HeadCache(key_cache_ptr + offset, value_cache_ptr + offset, block_table)


@triton.jit
def block_offset(cache: HeadCache, block: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    return tl.load(cache.block_table + block * CONFIG.table_stride).to(tl.int64) * CONFIG.block_stride


@triton.jit
def empty_softmax(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """For each query: the weighted sum of values, the largest score and the sum of weights."""
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    return total, tl.full((ROWS,), NO_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32)


@triton.jit
def attend(
    q: tl.tensor, softmax: tl.tuple, cache: HeadCache, first_block: tl.tensor, end_block: tl.tensor,
    positions: tl.tensor, length: tl.tensor, columns: tl.tensor, CONFIG: tl.constexpr, MASKED: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Fold a range of KV blocks into the running softmax. Without MASKED, every query must see all of them.

    `columns` are those of the values that it sums.
    """
    KEYS: tl.constexpr = CONFIG.tile_keys
    TILES: tl.constexpr = CONFIG.block_size // KEYS
    SCALE: tl.constexpr = CONFIG.scale * LOG2_E
    total, top, weight = softmax
    p, d = tl.arange(0, KEYS), tl.arange(0, q.shape[1])
    end_tile = end_block if TILES == 1 else tl.minimum(end_block * TILES, tl.cdiv(length, KEYS))
    for tile in range(first_block * TILES, end_tile):
        rows = block_offset(cache, tile // TILES, CONFIG) + (tile % TILES * KEYS + p[:, None]) * CONFIG.head_dim
        seen = tile * KEYS + p
        if MASKED or CONFIG.padded_dim != CONFIG.head_dim:
            written = seen[:, None] < length
            k = tl.load(cache.k + (rows + d[None, :]), written & (d[None, :] < CONFIG.head_dim), 0.0)
            v = tl.load(cache.v + (rows + columns[None, :]), written & (columns[None, :] < CONFIG.head_dim), 0.0)
        else:
            k, v = tl.load(cache.k + (rows + d[None, :])), tl.load(cache.v + (rows + columns[None, :]))
        score = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee")
        if MASKED:
            visible = seen[None, :] <= positions[:, None]
            if CONFIG.window > 0:
                visible &= seen[None, :] > positions[:, None] - CONFIG.window
            score = tl.where(visible, score, -float("inf"))
        new_top = tl.maximum(top, tl.max(score, 1) * SCALE)
        share, fade = tl.exp2(score * SCALE - new_top[:, None]), tl.exp2(top - new_top)
        total = tl.dot(share.to(q.dtype), v.to(q.dtype), total * fade[:, None], input_precision="ieee")
        weight = weight * fade + tl.sum(share, 1)
        top = new_top
    return total, top, weight


@triton.jit
def with_sink(weight: tl.tensor, top: tl.tensor, sinks_ptr: tl.tensor, head: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The divisor of a finished softmax."""
    if sinks_ptr is not None:
        weight += tl.exp2(tl.minimum(tl.load(sinks_ptr + head, mask, 0.0).to(tl.float32) * LOG2_E - top, 126.0))
    return tl.maximum(weight, 1e-30)


def has_small_tiles(inputs: Tensors) -> bool:
    """Whether shared memory holds several tiles. The widest heads in float32 leave room for one."""
    return 16 * inputs["keys"].shape[3] * inputs["q"].element_size() <= _TILE_BYTES
