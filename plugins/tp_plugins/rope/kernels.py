"""QK norm, RoPE and the KV cache write, as the tail of an epilogue."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import BLOCK_SIZE, ForwardBatch
from tp_plugins.contract import Tensors
from tp_plugins.epilogue.args import EpilogueArgs, launch_options
from tp_plugins.epilogue.kernels import Chunk, ColumnRange, Pointers, load_tile, run_epilogue
from tp_plugins.primitives import only_if, table_entry, weight_or_replacement
from tp_plugins.rope import Rope


class _HeadNorm(NamedTuple):
    low_weight: tl.tensor
    high_weight: tl.tensor
    eps: tl.tensor


class _RopeArgs(NamedTuple):
    section: tl.tensor  # 0, 1 or 2, for q, k or v
    cos: tl.tensor
    sin: tl.tensor
    query_ptrs: tl.tensor  # for each token, to the thread block's first head
    cache_ptrs: tl.tensor  # likewise
    norm: _HeadNorm  # or an empty tuple
    head_dim: tl.constexpr
    block_size: tl.constexpr


@triton.jit
def _store_head(ptrs: tl.tensor, half: tl.tensor, low: tl.tensor, high: tl.tensor, mask: tl.tensor) -> None:
    if ptrs.dtype.element_ty == tl.float8e4nv:
        low, high = tl.clamp(low, -448.0, 448.0), tl.clamp(high, -448.0, 448.0)
    tl.store(ptrs, low.to(ptrs.dtype.element_ty), mask)
    tl.store(ptrs + half, high.to(ptrs.dtype.element_ty), mask)


@triton.jit
def _rotate_head(args: _RopeArgs, head: tl.tensor, left: Chunk, right: Chunk) -> None:
    D: tl.constexpr = args.head_dim
    low, high, d = left.acc, right.acc, tl.arange(0, left.acc.shape[0])[:, None]
    if len(args.norm) > 0:
        inverse_rms = tl.rsqrt(tl.sum(low * low + high * high, 0) / D + args.norm.eps)[None, :]
        low = tl.where(args.section < 2, low * inverse_rms * args.norm.low_weight[:, None], low)
        high = tl.where(args.section < 2, high * inverse_rms * args.norm.high_weight[:, None], high)
    low, high = low * args.cos - high * args.sin, high * args.cos + low * args.sin
    if args.section == 0:
        _store_head(args.query_ptrs[None, :] + head * D + d, D // 2, low, high, left.mask)
    else:
        _store_head(args.cache_ptrs[None, :] + head * (args.block_size * D) + d, D // 2, low, high, left.mask)


@triton.jit(do_not_specialize=["module", "norm_module", "chunks"])
def _rotate_and_cache(
    out_ptr: tl.tensor, angles_ptr: tl.tensor, key_cache_ptr: tl.tensor, value_cache_ptr: tl.tensor,
    q_norm_ptr: tl.tensor, k_norm_ptr: tl.tensor, positions_ptr: tl.tensor, slot_mapping_ptr: tl.tensor,
    norm_module: tl.int32, eps: tl.float32, chunks: tl.int32, y_ptr: tl.tensor, shrunk_ptr: tl.tensor,
    bias_ptr: tl.tensor, tiles_ptr: tl.tensor, table_ptr: tl.tensor, module: tl.int32,
    CONFIG: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """y [tokens, splits, (HEADS + 2 KV_HEADS) D] -> out [tokens, HEADS D] and caches [blocks, KV_HEADS, BLOCK_SIZE, D].

    A pair of chunks is both halves of one head of q, k or v, so the rotation needs no exchange between threads.
    """
    HALF: tl.constexpr = D // 2
    tile = load_tile(tiles_ptr, CONFIG, PDL)
    if tile.num_rows > 0:
        index = tl.program_id(0) * chunks
        section = (index >= HEADS).to(tl.int32) + (index >= HEADS + KV_HEADS).to(tl.int32)
        first_head = tl.where(section == 0, 0, HEADS + (section - 1) * KV_HEADS)
        head, d = index - first_head, tl.arange(0, tl.constexpr(CONFIG.block_n))
        angle = angles_ptr + tl.load(positions_ptr + tile.rows, tile.mask, 0)[None, :] * D + d[:, None]
        rotated = only_if(tile.mask[None, :] & (d[:, None] < HALF), section < 2)
        cos, sin = tl.load(angle, rotated, 1.0), tl.load(angle + HALF, rotated, 0.0)
        kv_slot = tl.load(slot_mapping_ptr + tile.rows, tile.mask, 0).to(tl.int64)
        cache = tl.multiple_of(key_cache_ptr if section == 1 else value_cache_ptr, 16)
        cache_ptrs = cache + kv_slot // BLOCK_SIZE * BLOCK_STRIDE + (head * BLOCK_SIZE + kv_slot % BLOCK_SIZE) * D
        if q_norm_ptr is not None:
            entry = table_entry(table_ptr, tile.adapter_slot, norm_module + tl.minimum(section, 1), CONFIG.modules)
            weight = weight_or_replacement(q_norm_ptr if section == 0 else k_norm_ptr, entry) + d
            norm = _HeadNorm(
                tl.load(weight, d < HALF, 0.0).to(tl.float32), tl.load(weight + HALF, d < HALF, 0.0).to(tl.float32), eps
            )
        else:
            norm = ()  # type: ignore[assignment]
        run_epilogue(
            Pointers(y_ptr, shrunk_ptr, bias_ptr), table_ptr, module, tile,
            ColumnRange(section, first_head * D, head * D), ColumnRange(section, first_head * D, head * D + HALF),
            chunks, HEADS * D, D, HALF, _rotate_head,
            _RopeArgs(section, cos, sin, out_ptr + (tile.rows * HEADS + head) * D, cache_ptrs, norm, D, BLOCK_SIZE),
            CONFIG, PDL,
        )  # fmt: skip


def rotate_and_cache(batch: ForwardBatch, args: EpilogueArgs, rope: Rope, inputs: Tensors, out: Tensor) -> None:
    heads = rope.heads + 2 * rope.kv_heads
    chunks = next(count for count in range(args.chunks_per_block(batch, heads), 0, -1) if rope.kv_heads % count == 0)
    batch.launcher(
        _rotate_and_cache, (heads // chunks, len(batch.tiles)),
        out, inputs["angles"], inputs["keys"], inputs["values"], inputs.get("q_norm"), inputs.get("k_norm"),
        batch.positions, batch.slot_mapping, rope.norm_module, rope.eps,
        *args.kernel_args(batch, out, chunks, max(16, triton.next_power_of_2(rope.head_dim // 2))),
        HEADS=rope.heads, KV_HEADS=rope.kv_heads, D=rope.head_dim, BLOCK_SIZE=BLOCK_SIZE,
        BLOCK_STRIDE=inputs["keys"].stride(0), **launch_options(batch),
    )  # fmt: skip
