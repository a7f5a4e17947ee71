"""The stages that every epilogue kernel shares: sum the partials, expand, DoRA gain, shift and bias.

A block takes one tile of tokens (all with one adapter) and sweeps two runs of columns, a chunk at a time, because the
tails need pairs: gate and up, or the halves of a head. Chunks are [columns, tokens], so that few tokens waste little
of the tensor core. The block asks for its part of the adapter before it waits for the product.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import FEW_TILES, Batch
from tp_plugins.primitives import GAIN, RANK, SHIFT, B, as_pointer, only_if, prefetch_bytes, release, table_entry, wait


class How(NamedTuple):
    """The compile-time shape of an epilogue."""

    width: int
    splits: int
    padded_splits: int  # to a power of two
    sections: int
    shrink_splits: int  # 0 without LoRA
    max_rank: int
    modules: int
    dora: bool
    bias: bool
    tile: int
    columns: int  # in one chunk of one run
    stages: int
    prefetch: bool


@dataclass(frozen=True)
class Geometry:
    columns: int
    warps: int
    stages: int
    blocks: int  # to aim at, for each multiprocessor
    prefetch: bool  # with many adapters, that takes more from the product than it gives


def geometry(batch: Batch) -> Geometry:
    if batch.tile > 16:
        return Geometry(columns=64, warps=4, stages=2, blocks=32, prefetch=False)
    return Geometry(columns=64, warps=2, stages=2, blocks=16, prefetch=len(batch.tiles) <= FEW_TILES)


def chunks_each(batch: Batch, chunks: int) -> int:
    """Of the chunks in a row, how many one block sweeps."""
    return max(1, min(16, chunks * len(batch.tiles) // (geometry(batch).blocks * batch.launcher.multiprocessors)))


@dataclass(frozen=True)
class Stages:
    """What to do to `y` before the tail."""

    y: Tensor
    widths: tuple[int, ...]
    module: int = 0
    shrunk: Tensor | None = None
    dora: bool = False
    bias: Tensor | None = None

    def arguments(self, batch: Batch, out: Tensor, columns: int) -> tuple[Any, ...]:
        """y, shrunk, bias, tiles, table, module and HOW. Without a bias, `out` stands in to give the model's type."""
        splits = self.y.shape[1] if self.y.dim() == 3 else 1
        how = How(
            width=self.y.shape[-1],
            splits=splits,
            padded_splits=triton.next_power_of_2(splits),
            sections=len(self.widths),
            shrink_splits=0 if self.shrunk is None else self.shrunk.shape[2],
            max_rank=batch.adapters.max_rank,
            modules=batch.adapters.modules,
            dora=self.dora,
            bias=self.bias is not None,
            tile=batch.tile,
            columns=columns,
            stages=geometry(batch).stages,
            prefetch=geometry(batch).prefetch,
        )
        bias = out if self.bias is None else self.bias
        shrunk = self.y if self.shrunk is None else self.shrunk
        return self.y, shrunk, bias, batch.tiles, batch.adapters.entries, self.module, how


@triton.jit
def load_tile(tiles: tl.tensor, HOW: tl.constexpr, PDL: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The rows of this block's tile, which of them exist, their slot and their number."""
    release(PDL)
    tile = tiles + tl.program_id(1) * 4
    first, count, slot = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    t = tl.arange(0, tl.constexpr(HOW.tile))
    return (first + t).to(tl.int64), t < count, slot, count


@triton.jit
def _look_up(table: tl.tensor, slot: tl.tensor, module: tl.tensor, HOW: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Rank, B, gain and shift. Without LoRA and DoRA, `module` means nothing and may lie outside the table."""
    entry, adapted = table_entry(table, slot, module, HOW.modules), HOW.dora or HOW.shrink_splits > 0
    rank = tl.multiple_of(tl.load(entry + RANK, adapted, 0).to(tl.int32), 8)
    return rank, tl.load(entry + B, adapted, 0), tl.load(entry + GAIN, adapted, 0), tl.load(entry + SHIFT, adapted, 0)


@triton.jit
def _prefetch_adapter(
    adapter: tl.tuple, first: tl.tensor, end: tl.tensor, size: tl.constexpr, PDL: tl.constexpr
) -> None:
    rank, b, gains, _ = adapter
    prefetch_bytes(b + first * rank * size, (end - first) * rank * size, PDL)
    prefetch_bytes(gains + first * 4, tl.where(gains != 0, (end - first) * 4, 0), PDL)


@triton.jit
def _load_shrunk(
    shrunk: tl.tensor, tile: tl.tuple, section: tl.tensor, rank: tl.tensor, first_rank: tl.tensor, HOW: tl.constexpr
) -> tl.tensor:
    """[16 ranks, tokens]"""
    rows, live = tile
    r = first_rank + tl.arange(0, 16)
    at = shrunk + (rows[None, :] * HOW.sections + section) * (HOW.shrink_splits * HOW.max_rank) + r[:, None]
    mask = only_if(live[None, :], first_rank < rank if HOW.shrink_splits > 0 else False)
    total = tl.load(at, mask, 0.0)
    for split in tl.static_range(1, tl.constexpr(HOW.shrink_splits)):
        total += tl.load(at + split * HOW.max_rank, mask, 0.0)
    return total


@triton.jit
def _finish_chunk(
    inputs: tl.tuple, tile: tl.tuple, run: tl.tuple, adapter: tl.tuple, u: tl.tensor, n: tl.tensor, inside: tl.tensor,
    HOW: tl.constexpr, GENERAL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Columns `n` of the run's section, in float32. Unless GENERAL, `u` has all the ranks and there is no shift."""
    y, shrunk, bias = inputs
    rows, live = tile
    section, offset, _ = run
    rank, b, gains, shifts = adapter
    if HOW.splits == 1:
        at = y + rows[None, :] * HOW.width + (offset + n)[:, None]
        total = tl.load(at, inside[:, None] & live[None, :], 0.0).to(tl.float32)
    else:  # one load and a sum: separate loads get a layout in shared memory that is copied four bytes at a time
        split = tl.arange(0, tl.constexpr(HOW.padded_splits))[None, None, :]
        at = y + (rows[None, :, None] * HOW.splits + split) * HOW.width + (offset + n)[:, None, None]
        exists = inside[:, None, None] & live[None, :, None] & (split < HOW.splits)
        total = tl.sum(tl.load(at, exists, 0.0).to(tl.float32), 2)
    if HOW.shrink_splits > 0:
        r = tl.arange(0, 16)
        factors = as_pointer(b, u.dtype) + n[:, None] * rank + r[None, :]
        factor = tl.load(factors, inside[:, None] & (r[None, :] < rank), 0.0)
        total = tl.dot(factor, u, total, input_precision="ieee")
        if GENERAL:
            for first_rank in range(16, rank, 16):
                more = tl.load(factors + first_rank, inside[:, None] & (first_rank + r[None, :] < rank), 0.0)
                v = _load_shrunk(shrunk, tile, section, rank, first_rank, HOW).to(u.dtype)
                total = tl.dot(more, v, total, input_precision="ieee")
    if HOW.dora:
        gain = tl.load(as_pointer(gains, tl.float32) + n, only_if(inside, gains != 0), 0.0)
        total *= tl.where(gains != 0, gain, 1.0)[:, None]
        if GENERAL:
            total += tl.load(as_pointer(shifts, tl.float32) + n, only_if(inside, shifts != 0), 0.0)[:, None]
    if HOW.bias:
        total += tl.load(bias + offset + n, inside, 0.0).to(tl.float32)[:, None]
    return total


@triton.jit
def _sweep(
    inputs: tl.tuple, tile: tl.tuple, runs: tl.tuple, adapters: tl.tuple, chunks: tl.tensor, end: tl.tensor,
    STEP: tl.constexpr, USED: tl.constexpr, TAIL: tl.constexpr, tail: tl.tuple,
    HOW: tl.constexpr, GENERAL: tl.constexpr,
) -> None:  # fmt: skip
    dtype: tl.constexpr = inputs[2].dtype.element_ty
    u0 = _load_shrunk(inputs[1], tile, runs[0][0], adapters[0][0], 0, HOW).to(dtype)
    u1 = _load_shrunk(inputs[1], tile, runs[1][0], adapters[1][0], 0, HOW).to(dtype)
    c = tl.arange(0, tl.constexpr(HOW.columns))
    for chunk in tl.range(0, chunks, num_stages=1 if GENERAL else HOW.stages):
        n0, n1 = runs[0][2] + chunk * STEP + c, runs[1][2] + chunk * STEP + c
        inside0, inside1 = (c < USED) & (n0 < end), (c < USED) & (n1 < end)
        left = _finish_chunk(inputs, tile, runs[0], adapters[0], u0, n0, inside0, HOW, GENERAL)
        right = _finish_chunk(inputs, tile, runs[1], adapters[1], u1, n1, inside1, HOW, GENERAL)
        TAIL(
            tail,
            chunk,
            (left, n0, inside0[:, None] & tile[1][None, :]),
            (right, n1, inside1[:, None] & tile[1][None, :]),
        )


@triton.jit
def finish(
    inputs: tl.tuple, table: tl.tensor, module: tl.tensor, slot: tl.tensor, tile: tl.tuple, runs: tl.tuple,
    chunks: tl.tensor, end: tl.tensor, STEP: tl.constexpr, USED: tl.constexpr, TAIL: tl.constexpr, tail: tl.tuple,
    HOW: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Call TAIL(tail, chunk, left, right) for each chunk; a side is (values, columns within the section, mask).

    `inputs` is (y, shrunk, bias) and `tile` is (rows, which exist). A run is (section, the section's first column in y,
    the run's first column within the section). Its chunks lie STEP apart, have USED columns and stop at `end`.
    The common adapter, of rank 16 or less, gets a loop with no loop inside, which the compiler can pipeline.
    """
    adapters = _look_up(table, slot, module + runs[0][0], HOW), _look_up(table, slot, module + runs[1][0], HOW)
    size: tl.constexpr = inputs[2].dtype.element_ty.primitive_bitwidth // 8
    if HOW.prefetch:
        _prefetch_adapter(adapters[0], runs[0][2], tl.minimum(runs[0][2] + chunks * STEP, end), size, PDL)
        if STEP == USED:  # otherwise the runs interleave, and that covered both
            _prefetch_adapter(adapters[1], runs[1][2], tl.minimum(runs[1][2] + chunks * STEP, end), size, PDL)
    wait(PDL)
    if tl.maximum(adapters[0][0], adapters[1][0]) > 16 or (adapters[0][3] | adapters[1][3]) != 0:
        _sweep(inputs, tile, runs, adapters, chunks, end, STEP, USED, TAIL, tail, HOW, True)
    else:
        _sweep(inputs, tile, runs, adapters, chunks, end, STEP, USED, TAIL, tail, HOW, False)


@triton.jit
def _store_both(tail: tl.tuple, chunk: tl.tensor, left: tl.tuple, right: tl.tuple) -> None:
    tl.store(tail[0][None, :] + left[1][:, None], left[0], left[2])
    tl.store(tail[0][None, :] + right[1][:, None], right[0], right[2])


@triton.jit(do_not_specialize=["module", "chunks"])
def _store_plain(
    out: tl.tensor, chunks: tl.int32, y: tl.tensor, shrunk: tl.tensor, bias: tl.tensor, tiles: tl.tensor,
    table: tl.tensor, module: tl.int32, HOW: tl.constexpr, SECTION: tl.constexpr, OFFSET: tl.constexpr,
    WIDTH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One section of y [tokens, splits, N] -> the same columns of out [tokens, N]."""
    BN: tl.constexpr = HOW.columns
    rows, live, slot, count = load_tile(tiles, HOW, PDL)
    if count > 0:
        first = tl.program_id(0) * chunks * (2 * BN)
        finish(
            (y, shrunk, bias), table, module, slot, (rows, live),
            ((SECTION, OFFSET, first), (SECTION, OFFSET, first + BN)), chunks, WIDTH, 2 * BN, BN,
            _store_both, (out + rows * HOW.width + OFFSET,), HOW, PDL,
        )  # fmt: skip


def store_plain(batch: Batch, stages: Stages, out: Tensor) -> None:
    offset, shape = 0, geometry(batch)
    for section, width in enumerate(stages.widths):
        total = triton.cdiv(width, 2 * shape.columns)
        chunks = chunks_each(batch, total)
        batch.launcher(
            _store_plain, (triton.cdiv(total, chunks), len(batch.tiles)), out, chunks,
            *stages.arguments(batch, out, shape.columns), SECTION=section, OFFSET=offset, WIDTH=width,
            num_warps=shape.warps, num_stages=2,
        )  # fmt: skip
        offset += width
