"""Long prefills attend to their earlier keys through cuDNN, which on Hopper is a third faster than our kernel.

cuDNN compiles for each shape, so it gets only a few: PREFIX_TILE queries against a multiple of PREFIX_TILE keys, all of
which they see. The prefill kernel then takes its softmax on through the causal rest. A sequence's first tiles are one
causal call.
"""

import itertools
import threading
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.attention.kernels import AttentionConfig, block_offset, head_cache
from tp_plugins.batch import BLOCK_SIZE, MAX_CAUSAL_TILES, MIN_CAUSAL_TILES, PREFIX_TILE, ForwardBatch, PrefixTile
from tp_plugins.contract import Tensors
from tp_plugins.errors import ConfigError
from tp_plugins.launcher import is_hopper
from tp_plugins.primitives import release, wait

MAX_KEYS = 16 * PREFIX_TILE  # in one call, which bounds the shapes and the gathered copy
_MIN_WIDTH = 2048  # of a token's queries; below it a call takes longer to launch than to run
_warm = threading.local()  # torch keeps cuDNN's plans for each thread


class Partial(NamedTuple):
    """Attention over some of the keys."""

    out: Tensor  # [rows, heads, head_dim]
    log_sums: Tensor  # float32 [heads, rows]: of exp(score)


def uses_cudnn(q: Tensor, config: AttentionConfig) -> bool:
    suits = not config.window and config.head_dim in (64, 128) and q.element_size() == 2 and q.shape[1] >= _MIN_WIDTH
    return suits and len(q) >= PREFIX_TILE and is_hopper(q.device)


def attend_to_prefixes(
    batch: ForwardBatch, inputs: Tensors, config: AttentionConfig
) -> Iterator[tuple[PrefixTile, Partial]]:
    q = inputs["q"].unflatten(1, (-1, config.head_dim))
    for offset, group in itertools.groupby(batch.prefix_tiles, attrgetter("block_table_offset")):
        tiles = list(group)
        partials: list[Partial | None] = [None] * len(tiles)
        for first in range(0, tiles[-1].num_keys, MAX_KEYS):
            count = min(tiles[-1].num_keys - first, MAX_KEYS)
            k, v = _gather(batch, inputs, config, offset + first // BLOCK_SIZE * config.table_stride, count)
            for index, tile in enumerate(tiles):
                if (keys := tile.num_keys - first) > 0:
                    rows = q[tile.first_row : tile.first_row + (keys if tile.causal else PREFIX_TILE)]
                    partial = attend_dense(rows, k[:keys], v[:keys], config.scale, tile.causal)
                    partials[index] = _merge(partials[index], partial)
        yield from zip(tiles, filter(None, partials), strict=True)


def warm_up(batch: ForwardBatch, inputs: Tensors, config: AttentionConfig) -> Partial:
    """Compile for every shape that the context allows. Gives a stand-in with which to compile the prefill kernel."""
    q, heads = inputs["q"], config.kv_heads * config.group
    _gather(batch, inputs, config, 0, BLOCK_SIZE)
    longest = min(MAX_KEYS, (batch.max_context - 1) // PREFIX_TILE * PREFIX_TILE)
    causal = min(len(q), batch.max_context, MAX_CAUSAL_TILES * PREFIX_TILE) // PREFIX_TILE * PREFIX_TILE
    if (
        q.is_cuda
        and longest
        and (key := (config, q.dtype, longest, causal)) not in vars(_warm).setdefault("done", set())
    ):
        _warm.done.add(key)
        rows = q.new_empty(causal, heads, config.head_dim).normal_()
        k, v = q.new_empty(2, max(longest, causal), config.kv_heads, config.head_dim).normal_()
        for count in range(PREFIX_TILE, longest + 1, PREFIX_TILE):
            _check(rows[:PREFIX_TILE], k[:count], v[:count], config.scale, False)
        for count in range(MIN_CAUSAL_TILES * PREFIX_TILE, causal + 1, PREFIX_TILE):
            _check(rows[:count], k[:count], v[:count], config.scale, True)
    return Partial(q, q.new_empty(heads, PREFIX_TILE, dtype=torch.float32))


def attend_dense(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> Partial:
    """Each is [tokens, heads, head_dim]."""
    out, log_sums, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        *(x[None].transpose(1, 2) for x in (q, k, v)), None, True, is_causal=causal, scale=scale
    )
    return Partial(out[0].transpose(0, 1).contiguous(), log_sums.reshape(q.shape[1], len(q)))


def attend_dense_reference(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool = False) -> Partial:
    """Causal queries are the last tokens of the keys."""
    scores = torch.einsum("qhgd,khd->hgqk", q.float().unflatten(1, (k.shape[1], -1)), k.float()) * scale
    if causal:
        scores += scores.new_full((len(q), len(k)), -torch.inf).triu(1 + len(k) - len(q))
    out = torch.einsum("hgqk,khd->qhgd", scores.softmax(3), v.float())
    return Partial(out.flatten(1, 2).to(q.dtype).contiguous(), scores.logsumexp(3).flatten(0, 1))


def _check(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> None:
    partial, expected = attend_dense(q, k, v, scale, causal), attend_dense_reference(q[-8:], k, v, scale, causal)
    error = (partial.out[-8:] - expected.out).float().norm() / expected.out.float().norm()
    if not max(error, (partial.log_sums[:, -8:] - expected.log_sums).abs().max()) < 0.05:
        raise ConfigError(
            f"cuDNN {torch.backends.cudnn.version()} gives wrong attention on {torch.cuda.get_device_name(q.device)}; "
            f"try another version of torch, or a max_num_batched_tokens below {PREFIX_TILE}, which does without it"
        )


def _merge(first: Partial | None, second: Partial) -> Partial:
    if first is None:
        return second
    share = torch.sigmoid(second.log_sums - first.log_sums).T[..., None]
    out = torch.lerp(first.out.float(), second.out.float(), share).to(first.out.dtype)
    return Partial(out.contiguous(), torch.logaddexp(first.log_sums, second.log_sums))


@triton.jit(do_not_specialize=["first_block"], do_not_specialize_on_alignment=["block_table_ptr"])
def _gather_blocks(
    key_cache_ptr: tl.tensor, value_cache_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor,
    block_table_ptr: tl.tensor, first_block: tl.int32, CONFIG: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One head of one KV block -> its rows of k and v [tokens, kv_heads, head_dim]."""
    D: tl.constexpr = CONFIG.head_dim
    release(PDL)
    wait(PDL)
    block, kv_head = tl.program_id(0), tl.program_id(1)
    cache = head_cache(key_cache_ptr, value_cache_ptr, block_table_ptr + first_block, kv_head, CONFIG)
    p, d = tl.arange(0, tl.constexpr(CONFIG.block_size))[:, None], tl.arange(0, D)[None, :]
    source = block_offset(cache, block, CONFIG) + p * D + d
    target = ((block * CONFIG.block_size + p) * CONFIG.kv_heads + kv_head) * D + d
    tl.store(k_ptr + target, tl.load(cache.k + source).to(k_ptr.dtype.element_ty))
    tl.store(v_ptr + target, tl.load(cache.v + source).to(v_ptr.dtype.element_ty))


def _gather(batch: ForwardBatch, inputs: Tensors, config: AttentionConfig, first_block: int, count: int) -> Tensor:
    """[2, count, kv_heads, head_dim]: keys and values in the queries' dtype."""
    dense = inputs["q"].new_empty(2, count, config.kv_heads, config.head_dim)
    batch.launcher(
        _gather_blocks, (count // BLOCK_SIZE, config.kv_heads), inputs["keys"], inputs["values"], *dense,
        batch.block_table, first_block, CONFIG=config,
    )  # fmt: skip
    return dense
