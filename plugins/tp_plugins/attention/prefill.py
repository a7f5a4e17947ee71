"""Causal attention for runs of query tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.attention import prefix
from tp_plugins.attention.kernels import (
    LOG2_E,
    NO_SCORE,
    AttentionConfig,
    attend,
    empty_softmax,
    has_small_tiles,
    head_cache,
    with_sink,
)
from tp_plugins.batch import QUERY_BLOCK, ForwardBatch
from tp_plugins.contract import Tensors
from tp_plugins.primitives import only_if, opaque, release, wait

# Triton spends two on the block table, which leaves three KV blocks in flight and room for two thread blocks an SM.
_STAGES = 5
_MAX_COLUMNS = 256  # of the output, whose sums must fit the registers


@triton.jit(
    do_not_specialize=["prefix_item", "prefix_row", "prefix_keys"], do_not_specialize_on_alignment=["block_table_ptr"]
)
def _prefill(
    q_ptr: tl.tensor, key_cache_ptr: tl.tensor, value_cache_ptr: tl.tensor, out_ptr: tl.tensor, items_ptr: tl.tensor,
    block_table_ptr: tl.tensor, sinks_ptr: tl.tensor, prefix_out_ptr: tl.tensor, prefix_log_sums_ptr: tl.tensor,
    prefix_item: tl.int32, prefix_row: tl.int32, prefix_keys: tl.int32, CONFIG: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A thread block takes ROWS queries of one head, and COLUMNS of their output.

    KV blocks that all of them see whole go through without masks. With a prefix, the items from `prefix_item` on,
    which lie in the TILE rows from `prefix_row` on, have attended to their first `prefix_keys` keys already.
    """
    release(PDL)
    head, item = tl.program_id(0), items_ptr + tl.program_id(1) * 4
    first, count, start, table = tl.load(item), tl.load(item + 1), tl.load(item + 2), tl.load(item + 3)
    if count > 0 or tl.program_id(1) == 0:
        wait(PDL)
    if count > 0:
        WIDTH: tl.constexpr = CONFIG.kv_heads * CONFIG.group * CONFIG.head_dim
        t, d = tl.arange(0, ROWS), tl.arange(0, tl.constexpr(CONFIG.padded_dim))
        rows = (first + t).to(tl.int64)[:, None] * WIDTH + head * CONFIG.head_dim
        q = tl.load(q_ptr + rows + d[None, :], (t[:, None] < count) & (d[None, :] < CONFIG.head_dim), 0.0)
        columns = d if CONFIG.padded_dim == COLUMNS else tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
        offset, mask = rows + columns[None, :], (t[:, None] < count) & (columns[None, :] < CONFIG.head_dim)
        cache = head_cache(key_cache_ptr, value_cache_ptr, block_table_ptr + table, head // CONFIG.group, CONFIG)
        if prefix_out_ptr is None:
            total, top, weight = empty_softmax(ROWS, COLUMNS)
            softmax, first_block = (opaque(total, PDL), top, weight), 0  # seeing zeros, ptxas serialises the wgmmas
        else:
            begun = tl.program_id(1) >= prefix_item
            done = tl.load(prefix_out_ptr - prefix_row.to(tl.int64) * WIDTH + offset, only_if(mask, begun), 0.0)
            log_sum_ptrs = prefix_log_sums_ptr + head * TILE + first - prefix_row + t
            log_sum = tl.load(log_sum_ptrs, only_if(t < count, begun), NO_SCORE)
            softmax = done.to(tl.float32), log_sum * LOG2_E, tl.full((ROWS,), 1.0, tl.float32)
            first_block = tl.where(begun, prefix_keys // CONFIG.block_size, 0)
        length = start + count
        if CONFIG.window > 0:
            masked_from = tl.maximum(start + 1 - CONFIG.window, 0) // CONFIG.block_size
        else:
            masked_from = start // CONFIG.block_size
            softmax = attend(q, softmax, cache, first_block, masked_from, start + t, length, columns, CONFIG, False)
        end = tl.cdiv(length, CONFIG.block_size)
        total, top, weight = attend(q, softmax, cache, masked_from, end, start + t, length, columns, CONFIG, True)
        tl.store(out_ptr + offset, total / with_sink(weight, top, sinks_ptr, head, True)[:, None], mask)


def prefill(batch: ForwardBatch, inputs: Tensors, out: Tensor, config: AttentionConfig) -> None:
    columns, stages = min(config.padded_dim, _MAX_COLUMNS), _STAGES if has_small_tiles(inputs) else 1
    if not batch.launcher.roomy and config.padded_dim * inputs["q"].element_size() > 256:  # the queries take more
        stages = min(stages, 3)

    def launch(items: Tensor, partial: prefix.Partial | None = None, place: tuple[int, ...] = (0, 0, 0)) -> None:
        batch.launcher(
            _prefill, (config.kv_heads * config.group, len(items), config.padded_dim // columns),
            inputs["q"], inputs["keys"], inputs["values"], out, items, batch.block_table, inputs.get("sinks"),
            *(partial or (None, None)), *place, CONFIG=config, ROWS=QUERY_BLOCK, COLUMNS=columns,
            TILE=prefix.PREFIX_TILE, num_warps=4, num_stages=stages,
        )  # fmt: skip

    items = batch.prefills
    if (batch.prefix_tiles or batch.launcher.compile_only) and prefix.uses_cudnn(inputs["q"], config):
        if batch.launcher.compile_only:
            launch(items, prefix.warm_up(batch, inputs, config))
        else:
            # The items of no tile go with the first tile's. Alone, a few long ones would leave most SMs idle.
            loose = first_tiled = min(tile.items.start for tile in batch.prefix_tiles)
            for tile, partial in prefix.attend_to_prefixes(batch, inputs, config):
                if tile.causal:
                    if "sinks" in inputs:
                        partial.out.mul_(torch.sigmoid(partial.log_sums.T - inputs["sinks"])[..., None])
                    out[tile.first_row : tile.first_row + tile.num_keys] = partial.out.flatten(1)
                elif tile.items.start == first_tiled:
                    launch(items[: tile.items.stop], partial, (first_tiled, tile.first_row, tile.num_keys))
                    loose = 0
                else:
                    launch(items[tile.items], partial, (0, tile.first_row, tile.num_keys))
            items = items[:loose]
    launch(items)
