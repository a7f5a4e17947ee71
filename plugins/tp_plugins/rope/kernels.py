"""Head norm, rotation and the cache write, as the tail of an epilogue."""

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import BLOCK_SIZE, ForwardBatch
from tp_plugins.contract import Tensors
from tp_plugins.epilogue.kernels import finish, load_tile
from tp_plugins.epilogue.stages import Stages, launch_options
from tp_plugins.primitives import only_if, table_entry, weight_or_replacement
from tp_plugins.rope import Rope


@triton.jit
def _store_head(at: tl.tensor, half: tl.tensor, low: tl.tensor, high: tl.tensor, mask: tl.tensor) -> None:
    if at.dtype.element_ty == tl.float8e4nv:
        low, high = tl.clamp(low, -448.0, 448.0), tl.clamp(high, -448.0, 448.0)
    tl.store(at, low.to(at.dtype.element_ty), mask)
    tl.store(at + half, high.to(at.dtype.element_ty), mask)


@triton.jit
def _rotate_head(tail: tl.tuple, chunk: tl.tensor, left: tl.tuple, right: tl.tuple) -> None:
    section, cos, sin, queries, cached, norm = tail[0]
    D: tl.constexpr = tail[1]
    BLOCK_SIZE: tl.constexpr = tail[2]
    low, _, mask = left
    high, d = right[0], tl.arange(0, low.shape[0])[:, None]
    if len(norm) > 0:
        unit = tl.rsqrt(tl.sum(low * low + high * high, 0) / D + norm[2])[None, :]
        low = tl.where(section < 2, low * unit * norm[0][:, None], low)
        high = tl.where(section < 2, high * unit * norm[1][:, None], high)
    low, high = low * cos - high * sin, high * cos + low * sin
    if section == 0:
        _store_head(queries[None, :] + chunk * D + d, D // 2, low, high, mask)
    else:
        _store_head(cached[None, :] + chunk * (BLOCK_SIZE * D) + d, D // 2, low, high, mask)


@triton.jit(do_not_specialize=["module", "norm_module", "chunks"])
def _rotate_and_cache(
    out: tl.tensor, angles: tl.tensor, keys: tl.tensor, values: tl.tensor, q_norm: tl.tensor, k_norm: tl.tensor,
    positions: tl.tensor, slot_mapping: tl.tensor, norm_module: tl.int32, eps: tl.float32, chunks: tl.int32,
    y: tl.tensor, shrunk: tl.tensor, bias: tl.tensor, tiles: tl.tensor, table: tl.tensor, module: tl.int32,
    HOW: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A chunk is both halves of one head of q, k or v, so the rotation needs no exchange between threads."""
    HALF: tl.constexpr = D // 2
    rows, live, adapter_slot, count = load_tile(tiles, HOW, PDL)
    if count > 0:
        index = tl.program_id(0) * chunks
        section = (index >= HEADS).to(tl.int32) + (index >= HEADS + KV_HEADS).to(tl.int32)
        first_head = tl.where(section == 0, 0, HEADS + (section - 1) * KV_HEADS)
        head, d = index - first_head, tl.arange(0, tl.constexpr(HOW.columns))
        angle = angles + tl.load(positions + rows, live, 0)[None, :] * D + d[:, None]
        rotated = only_if(live[None, :] & (d[:, None] < HALF), section < 2)
        cos, sin = tl.load(angle, rotated, 1.0), tl.load(angle + HALF, rotated, 0.0)
        kv_slot = tl.load(slot_mapping + rows, live, 0).to(tl.int64)
        cache = tl.multiple_of(keys if section == 1 else values, 16)
        cached = cache + ((kv_slot // BLOCK_SIZE * KV_HEADS + head) * BLOCK_SIZE + kv_slot % BLOCK_SIZE) * D
        if q_norm is not None:
            entry = table_entry(table, adapter_slot, norm_module + tl.minimum(section, 1), HOW.modules)
            weight = weight_or_replacement(q_norm if section == 0 else k_norm, entry) + d
            norm = (
                tl.load(weight, d < HALF, 0.0).to(tl.float32),
                tl.load(weight + HALF, d < HALF, 0.0).to(tl.float32),
                eps,
            )
        else:
            norm = ()  # type: ignore[assignment]
        finish(
            (y, shrunk, bias), table, module, adapter_slot, (rows, live),
            ((section, first_head * D, head * D), (section, first_head * D, head * D + HALF)),
            chunks, HEADS * D, D, HALF,
            _rotate_head, ((section, cos, sin, out + (rows * HEADS + head) * D, cached, norm), D, BLOCK_SIZE), HOW, PDL,
        )  # fmt: skip


def rotate_and_cache(batch: ForwardBatch, stages: Stages, rope: Rope, inputs: Tensors, out: Tensor) -> None:
    heads = rope.heads + 2 * rope.kv_heads
    chunks = next(count for count in range(stages.chunks_each(batch, heads), 0, -1) if rope.kv_heads % count == 0)
    batch.launcher(
        _rotate_and_cache, (heads // chunks, len(batch.tiles)),
        out, inputs["angles"], inputs["keys"], inputs["values"], inputs.get("q_norm"), inputs.get("k_norm"),
        batch.positions, batch.slot_mapping, rope.norm_module, rope.eps,
        *stages.arguments(batch, out, chunks, max(16, triton.next_power_of_2(rope.head_dim // 2))),
        HEADS=rope.heads, KV_HEADS=rope.kv_heads, D=rope.head_dim, BLOCK_SIZE=BLOCK_SIZE, **launch_options(batch),
    )  # fmt: skip
