"""Flash attention's online softmax over the paged KV cache, which the decode and prefill kernels share."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from tp_plugins.batch import BLOCK_SIZE
from tp_plugins.contract import Tensors

NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row which sees no key in a KV block gives no NaN


class AttentionConfig(NamedTuple):
    """Compile-time constants."""

    kv_heads: int
    group: int  # query heads for each KV head
    head_dim: int
    padded_dim: int  # a power of two
    block_size: int
    block_stride: int  # elements from one KV block to the next
    window: int
    scale: float  # of the scores, for exp2

    @classmethod
    def of(cls, inputs: Tensors, window: int) -> "AttentionConfig":
        _, kv_heads, _, head_dim = inputs["keys"].shape
        return cls(
            kv_heads=kv_heads,
            group=inputs["q"].shape[1] // (kv_heads * head_dim),
            head_dim=head_dim,
            padded_dim=max(16, triton.next_power_of_2(head_dim)),
            block_size=BLOCK_SIZE,
            block_stride=inputs["keys"].stride(0),
            window=window,
            scale=math.log2(math.e) / math.sqrt(head_dim),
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
def empty_softmax(q: tl.tensor) -> tuple[tl.tensor, ...]:
    """For each query: the weighted sum of values, the largest score and the sum of weights."""
    ROWS: tl.constexpr = q.shape[0]
    return tl.zeros(q.shape, tl.float32), tl.full((ROWS,), NO_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32)


@triton.jit
def attend(
    q: tl.tensor, softmax: tl.tuple, cache: HeadCache, first_block: tl.tensor, end_block: tl.tensor,
    positions: tl.tensor, length: tl.tensor, CONFIG: tl.constexpr, MASKED: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Fold a range of KV blocks into the running softmax. Without MASKED, every query must see all of them."""
    total, top, weight = softmax
    p, d = tl.arange(0, tl.constexpr(CONFIG.block_size)), tl.arange(0, q.shape[1])
    for block in range(first_block, end_block):
        offset = tl.load(cache.block_table + block).to(tl.int64) * CONFIG.block_stride
        offset += p[:, None] * CONFIG.head_dim + d[None, :]
        seen = block * CONFIG.block_size + p
        if MASKED or CONFIG.padded_dim != CONFIG.head_dim:
            written = (seen[:, None] < length) & (d[None, :] < CONFIG.head_dim)
            k, v = tl.load(cache.k + offset, written, 0.0), tl.load(cache.v + offset, written, 0.0)
        else:
            k, v = tl.load(cache.k + offset), tl.load(cache.v + offset)
        score = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee")
        if MASKED:
            visible = seen[None, :] <= positions[:, None]
            if CONFIG.window > 0:
                visible &= seen[None, :] > positions[:, None] - CONFIG.window
            score = tl.where(visible, score, -float("inf"))
        new_top = tl.maximum(top, tl.max(score, 1) * CONFIG.scale)
        share, fade = tl.exp2(score * CONFIG.scale - new_top[:, None]), tl.exp2(top - new_top)
        total = tl.dot(share.to(q.dtype), v.to(q.dtype), total * fade[:, None], input_precision="ieee")
        weight = weight * fade + tl.sum(share, 1)
        top = new_top
    return total, top, weight


def has_small_tiles(inputs: Tensors) -> bool:
    """Whether shared memory holds several KV blocks. Wide heads and float32 leave room for one."""
    return inputs["keys"].shape[3] * inputs["q"].element_size() <= 256
