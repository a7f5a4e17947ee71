"""QK norm, RoPE and the KV cache write, as the tail of an epilogue."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import BLOCK_SIZE, ForwardBatch
from tp_plugins.contract import Tensors
from tp_plugins.epilogue.args import EpilogueArgs, launch_options
from tp_plugins.epilogue.kernels import Chunk, ColumnRange, Pointers, Tile, load_tile, run_epilogue
from tp_plugins.primitives import only_if, table_entry, weight_or_replacement
from tp_plugins.rope import Rope


class _RopeConfig(NamedTuple):
    """The compile-time constants of a `Rope`."""

    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int
    norm_offset: float
    row_norm: bool
    v_norm: bool
    k_is_v: bool
    gated: bool
    beta: float
    period: int
    block_size: int
    block_stride: int


class _HeadNorm(NamedTuple):
    low_weight: tl.tensor
    high_weight: tl.tensor


class _RowNorm(NamedTuple):
    """A norm over all heads. Its weight differs by head, and the kernel before this one makes its mean squares."""

    weight_ptr: tl.tensor
    mean_square_ptrs: tl.tensor
    mask: tl.tensor


class _RopeArgs(NamedTuple):
    section: tl.tensor  # 0, 1 or 2, for q, k or v
    first_head: tl.tensor  # the thread block's, within the section
    low: tl.tensor  # where in a head the left chunk's columns lie
    high: tl.tensor  # and the right chunk's
    cos: tl.tensor
    sin: tl.tensor
    query_ptrs: tl.tensor  # for each token, to its first head
    gate_ptrs: tl.tensor  # likewise
    cache_ptrs: tl.tensor
    norm: tl.tuple  # a _HeadNorm, a _RowNorm or nothing
    eps: tl.tensor
    rope: tl.constexpr


@triton.jit
def _store_head(ptrs: tl.tensor, args: _RopeArgs, low: tl.tensor, high: tl.tensor, mask: tl.tensor) -> None:
    if ptrs.dtype.element_ty == tl.float8e4nv:
        low, high = tl.clamp(low, -448.0, 448.0), tl.clamp(high, -448.0, 448.0)
    tl.store(ptrs[None, :] + args.low[:, None], low.to(ptrs.dtype.element_ty), mask)
    tl.store(ptrs[None, :] + args.high[:, None], high.to(ptrs.dtype.element_ty), mask)


@triton.jit
def _load_weights(
    low_ptrs: tl.tensor, high_ptrs: tl.tensor, mask: tl.tensor, section: tl.tensor, ROPE: tl.constexpr
) -> _HeadNorm:
    """For v, they are ones."""
    mask = only_if(mask, section < 2)
    low, high = tl.load(low_ptrs, mask, 0.0).to(tl.float32), tl.load(high_ptrs, mask, 0.0).to(tl.float32)
    offset = tl.where(section < 2, ROPE.norm_offset, 1.0)
    return _HeadNorm(low + offset, high + offset)


@triton.jit
def _normalize(args: _RopeArgs, head: tl.tensor, low: tl.tensor, high: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    ROPE: tl.constexpr = args.rope
    mean_square = tl.sum(low * low + high * high, 0) / ROPE.head_dim
    if ROPE.row_norm:
        row, in_head = args.norm, tl.arange(0, low.shape[0]) < ROPE.head_dim // 2
        whole = tl.load(row.mean_square_ptrs, only_if(row.mask, args.section < 2), 1.0)
        mean_square = tl.where(args.section < 2, whole, mean_square) if ROPE.v_norm else whole
        at = row.weight_ptr + head * ROPE.head_dim
        weights = _load_weights(at + args.low, at + args.high, in_head, args.section, ROPE)
    else:
        weights = args.norm
    inverse_rms = tl.rsqrt(mean_square + args.eps)[None, :]
    if not ROPE.v_norm:
        inverse_rms = tl.where(args.section < 2, inverse_rms, 1.0)
    return low * inverse_rms * weights.low_weight[:, None], high * inverse_rms * weights.high_weight[:, None]


@triton.jit
def _rotate_head(args: _RopeArgs, index: tl.tensor, left: Chunk, right: Chunk) -> None:
    ROPE: tl.constexpr = args.rope
    low, high, head = left.acc, right.acc, args.first_head + index
    if len(args.norm) > 0:
        low, high = _normalize(args, head, low, high)
    low, high = low * args.cos - high * args.sin, high * args.cos + low * args.sin
    query_ptrs = args.query_ptrs + head * ROPE.head_dim
    if ROPE.gated:
        is_gate = (args.section == 0) & (head % 2 == 1)
        low, high = tl.where(is_gate, left.acc, low), tl.where(is_gate, right.acc, high)
        query_ptrs = tl.where(is_gate, args.gate_ptrs, args.query_ptrs) + head // 2 * ROPE.head_dim
    cache_ptrs = args.cache_ptrs + head * (ROPE.block_size * ROPE.head_dim)
    if cache_ptrs.dtype == query_ptrs.dtype:
        _store_head(tl.where(args.section == 0, query_ptrs, cache_ptrs), args, low, high, left.mask)
    elif args.section == 0:
        _store_head(query_ptrs, args, low, high, left.mask)
    else:
        _store_head(cache_ptrs, args, low, high, left.mask)


@triton.jit
def _load_angles(
    angles_ptr: tl.tensor, positions_ptr: tl.tensor, tile: Tile, section: tl.tensor, d: tl.tensor, ROPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The cosines and sines [pairs, tokens], which are 1 and 0 for what is not rotated. They carry q's scale."""
    positions = tl.load(positions_ptr + tile.rows, tile.mask, 0)[None, :]
    if angles_ptr is not None:
        at = angles_ptr + positions * ROPE.rotary_dim + d[:, None]
        rotated = only_if(tile.mask[None, :] & (d[:, None] < ROPE.rotary_dim // 2), section < 2)
        cos, sin = tl.load(at, rotated, 1.0), tl.load(at + ROPE.rotary_dim // 2, rotated, 0.0)
    else:
        cos, sin = tl.full((1, 1), 1.0, tl.float32), tl.zeros((1, 1), tl.float32)
    if ROPE.period > 0:
        scale = 1 + tl.where(section == 0, ROPE.beta, 0.0) * tl.log(1.0 + positions // ROPE.period)
        cos, sin = cos * scale, sin * scale
    return cos, sin


@triton.jit(do_not_specialize=["module", "norm_module", "chunks"])
def _rotate_and_cache(
    query_ptr: tl.tensor, gate_ptr: tl.tensor, key_cache_ptr: tl.tensor, value_cache_ptr: tl.tensor,
    q_norm_ptr: tl.tensor, k_norm_ptr: tl.tensor, angles_ptr: tl.tensor, mean_squares_ptr: tl.tensor,
    positions_ptr: tl.tensor, slot_mapping_ptr: tl.tensor, norm_module: tl.int32, eps: tl.float32, chunks: tl.int32,
    y_ptr: tl.tensor, shrunk_ptr: tl.tensor, x_squares_ptr: tl.tensor, bias_ptr: tl.tensor, tiles_ptr: tl.tensor,
    table_ptr: tl.tensor, module: tl.int32, CONFIG: tl.constexpr, ROPE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """y [tokens, splits, sum(widths)] -> queries and gates [tokens, heads D], caches [blocks, kv_heads, block_size, D].

    A pair of chunks is one head of q, k or v. Each column of the left is rotated with the same column of the right, so
    the rotation needs no exchange between threads. The columns that are not rotated follow, half in each chunk.
    """
    D: tl.constexpr = ROPE.head_dim
    Q_HEADS: tl.constexpr = 2 * ROPE.heads if ROPE.gated else ROPE.heads  # a gate counts as a head
    tile = load_tile(tiles_ptr, CONFIG, PDL)
    if tile.num_rows > 0:
        index, d = tl.program_id(0) * chunks, tl.arange(0, tl.constexpr(CONFIG.block_n))
        section = (index >= Q_HEADS).to(tl.int32) + (index >= Q_HEADS + ROPE.kv_heads).to(tl.int32)
        head = index - tl.where(section == 0, 0, Q_HEADS + (section - 1) * ROPE.kv_heads)
        source = tl.minimum(section, 1) if ROPE.k_is_v else section
        offset = tl.where(source == 0, 0, Q_HEADS + (source - 1) * ROPE.kv_heads) * D
        if ROPE.rotary_dim > 0 and ROPE.rotary_dim < D:
            low = tl.where(d < ROPE.rotary_dim // 2, 0, ROPE.rotary_dim // 2)
            high = tl.where(d < ROPE.rotary_dim // 2, ROPE.rotary_dim // 2, D // 2)
        else:
            low, high = 0, D // 2
        cos, sin = _load_angles(angles_ptr, positions_ptr, tile, section, d, ROPE)
        kv_slot = tl.load(slot_mapping_ptr + tile.rows, tile.mask, 0).to(tl.int64)
        cache = tl.multiple_of(key_cache_ptr if section == 1 else value_cache_ptr, 16)
        cache_ptrs = cache + kv_slot // ROPE.block_size * ROPE.block_stride + kv_slot % ROPE.block_size * D
        low_d, high_d = low + d, high + d
        if q_norm_ptr is not None:
            q_or_k = tl.minimum(section, 1)
            entry = table_entry(table_ptr, tile.adapter_slot, norm_module + q_or_k, CONFIG.modules)
            weight = weight_or_replacement(q_norm_ptr if section == 0 else k_norm_ptr, entry)
            if ROPE.row_norm:
                norm = _RowNorm(weight, mean_squares_ptr + tile.rows * 2 + q_or_k, tile.mask)
            else:
                norm = _load_weights(weight + low_d, weight + high_d, d < D // 2, section, ROPE)
        else:
            norm = ()  # type: ignore[assignment]
        row = tile.rows * (ROPE.heads * D)
        run_epilogue(
            Pointers(y_ptr, shrunk_ptr, x_squares_ptr, bias_ptr), table_ptr, module, tile,
            ColumnRange(source, offset, head * D + low), ColumnRange(source, offset, head * D + high),
            chunks, Q_HEADS * D, D, D // 2, _rotate_head,
            _RopeArgs(
                section, head, low_d, high_d, cos, sin, query_ptr + row, gate_ptr + row, cache_ptrs, norm, eps, ROPE
            ),
            CONFIG, PDL,
        )  # fmt: skip


def rotate_and_cache(
    batch: ForwardBatch, args: EpilogueArgs, rope: Rope, inputs: Tensors, outputs: Sequence[Tensor]
) -> None:
    """What a layer lacks has a stand-in of its type, which the kernel never follows."""
    q, q_norm, angles = outputs[0], inputs.get("q_norm"), inputs.get("angles")
    keys, values = inputs.get("keys", q), inputs.get("values", q)
    heads = rope.widths[0] // rope.head_dim + 2 * rope.kv_heads
    block_n = max(16, triton.next_power_of_2(rope.head_dim // 2))
    most, common = args.chunks_per_block(batch, heads, block_n), math.gcd(rope.heads, rope.kv_heads)
    chunks = next(count for count in range(most, 0, -1) if common % count == 0)  # a thread block stays in one section
    config = _RopeConfig(
        rope.heads, rope.kv_heads, rope.head_dim, 0 if angles is None else angles.shape[1], rope.norm_offset,
        "mean_squares" in inputs, rope.v_norm, rope.k_is_v, rope.gated, *(rope.position_scale or (0.0, 0)), BLOCK_SIZE,
        keys.stride(0),
    )  # fmt: skip
    batch.launcher(
        _rotate_and_cache, (heads // chunks, len(batch.tiles)), q, outputs[-1], keys, values, q_norm,
        inputs.get("k_norm", q_norm), angles, inputs.get("mean_squares"), batch.positions, batch.slot_mapping,
        rope.norm_module, rope.eps, *args.kernel_args(batch, q, chunks, block_n), ROPE=config,
        **launch_options(batch, block_n),
    )  # fmt: skip
