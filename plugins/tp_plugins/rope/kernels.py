"""Head norm, rotation and the cache write, as the tail of an epilogue."""

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import PAGE, Batch
from tp_plugins.contract import Tensors
from tp_plugins.epilogue.kernels import Stages, block_shape, finish_pair, load_tile
from tp_plugins.primitives import only_if, table_entry, weight_or_replacement
from tp_plugins.rope import Rope


@triton.jit
def _store_cached(at: tl.tensor, block: tl.tensor, mask: tl.tensor) -> None:
    if at.dtype.element_ty == tl.float8e4nv:
        block = tl.clamp(block, -448.0, 448.0)
    tl.store(at, block.to(at.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["module", "norm_module"])
def _rotate_and_cache(
    out: tl.tensor, angles: tl.tensor, keys: tl.tensor, values: tl.tensor, q_norm: tl.tensor, k_norm: tl.tensor,
    positions: tl.tensor, cache_rows: tl.tensor, norm_module: tl.int32, eps: tl.float32,
    y: tl.tensor, shrunk: tl.tensor, bias: tl.tensor, tiles: tl.tensor, table: tl.tensor, module: tl.int32,
    HOW: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    TILE: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A block finishes both halves of one head of q, k or v, so the rotation needs no exchange between threads."""
    rows, live, slot, count = load_tile(tiles, TILE, PDL)
    if count > 0:
        HALF: tl.constexpr = D // 2
        section = (tl.program_id(0) >= HEADS).to(tl.int32) + (tl.program_id(0) >= HEADS + KV_HEADS).to(tl.int32)
        first_head = tl.where(section == 0, 0, HEADS + (section - 1) * KV_HEADS)
        head, d = tl.program_id(0) - first_head, tl.arange(0, BN)
        inside = d < HALF
        mask = live[:, None] & inside[None, :]
        angle = angles + tl.load(positions + rows, live, 0)[:, None] * D + d[None, :]
        rotated = only_if(mask, section < 2)
        cos, sin = tl.load(angle, rotated, 1.0), tl.load(angle + HALF, rotated, 0.0)
        cache_row = tl.load(cache_rows + rows, live, 0).to(tl.int64)
        low, high = finish_pair(
            y, shrunk, bias, table, module, rows, live, slot,
            (section, first_head * D, head * D + d, inside), (section, first_head * D, head * D + HALF + d, inside),
            HOW, PDL,
        )  # fmt: skip
        if q_norm is not None:  # noqa: SIM102 (the outer test is settled at compile time)
            if section < 2:
                entry = table_entry(table, slot, norm_module + section, HOW.modules)
                weight = weight_or_replacement(q_norm if section == 0 else k_norm, entry)
                unit = tl.rsqrt(tl.sum(low * low + high * high, 1) / D + eps)[:, None]
                low *= unit * tl.load(weight + d, inside, 0.0).to(tl.float32)[None, :]
                high *= unit * tl.load(weight + HALF + d, inside, 0.0).to(tl.float32)[None, :]
        low, high = low * cos - high * sin, high * cos + low * sin
        if section == 0:
            query = out + (rows[:, None] * HEADS + head) * D + d[None, :]
            tl.store(query, low, mask)
            tl.store(query + HALF, high, mask)
        else:
            offset = ((cache_row // PAGE * KV_HEADS + head) * PAGE + cache_row % PAGE)[:, None] * D + d[None, :]
            if section == 1:
                _store_cached(keys + offset, low, mask)
                _store_cached(keys + offset + HALF, high, mask)
            else:
                _store_cached(values + offset, low, mask)
                _store_cached(values + offset + HALF, high, mask)


def rotate_and_cache(batch: Batch, stages: Stages, rope: Rope, inputs: Tensors, out: Tensor) -> None:
    _, warps = block_shape(batch, sum(rope.widths))
    batch.launcher(
        _rotate_and_cache, (rope.heads + 2 * rope.kv_heads, len(batch.tiles)),
        out, inputs["angles"], inputs["keys"], inputs["values"], inputs.get("q_norm"), inputs.get("k_norm"),
        batch.positions, batch.cache_rows, rope.norm_module, rope.eps, *stages.arguments(batch, out),
        HEADS=rope.heads, KV_HEADS=rope.kv_heads, D=rope.head_dim, PAGE=PAGE, TILE=batch.tile,
        BN=max(16, triton.next_power_of_2(rope.head_dim // 2)), num_warps=warps, num_stages=1,
    )  # fmt: skip
