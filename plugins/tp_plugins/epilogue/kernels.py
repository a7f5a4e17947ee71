"""The stages that every epilogue kernel shares: sum the partials, expand, DoRA gain, shift and bias.

A block takes one tile of tokens (all with one adapter) and two runs of columns, because the tails need pairs: gate
and up, or the halves of a head. It loads the adapter's weights before it waits for the product.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import Batch
from tp_plugins.primitives import GAIN, RANK, SHIFT, B, as_pointer, only_if, release, table_entry, wait


class How(NamedTuple):
    """The compile-time shape of an epilogue."""

    width: int
    splits: int
    sections: int
    shrink_splits: int  # 0 without LoRA
    max_rank: int
    modules: int
    dora: bool
    bias: bool


@dataclass(frozen=True)
class Stages:
    """What to do to `y` before the tail."""

    y: Tensor
    widths: tuple[int, ...]
    module: int = 0
    shrunk: Tensor | None = None
    dora: bool = False
    bias: Tensor | None = None

    def arguments(self, batch: Batch, out: Tensor) -> tuple[Any, ...]:
        """y, shrunk, bias, tiles, table, module and HOW. Without a bias, `out` stands in to give the model's type."""
        how = How(
            width=self.y.shape[-1],
            splits=self.y.shape[1] if self.y.dim() == 3 else 1,
            sections=len(self.widths),
            shrink_splits=0 if self.shrunk is None else self.shrunk.shape[2],
            max_rank=batch.adapters.max_rank,
            modules=batch.adapters.modules,
            dora=self.dora,
            bias=self.bias is not None,
        )
        bias = out if self.bias is None else self.bias
        shrunk = self.y if self.shrunk is None else self.shrunk
        return self.y, shrunk, bias, batch.tiles, batch.adapters.entries, self.module, how


def block_shape(batch: Batch, width: int) -> tuple[int, int]:
    """The columns in each of a block's two runs, and its warps."""
    return (64, 2) if batch.tile <= 16 else (64, 4)


@triton.jit
def load_tile(tiles: tl.tensor, TILE: tl.constexpr, PDL: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The rows of this block's tile, which of them exist, their slot and their number."""
    release(PDL)
    tile = tiles + tl.program_id(1) * 4
    first, count, slot = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    t = tl.arange(0, TILE)
    return (first + t).to(tl.int64), t < count, slot, count


@triton.jit
def _load_b(b: tl.tensor, rank: tl.tensor, first_rank: tl.tensor, n: tl.tensor, inside: tl.tensor) -> tl.tensor:
    r = first_rank + tl.arange(0, 16)
    return tl.load(b + n[None, :] * rank + r[:, None], inside[None, :] & (r[:, None] < rank), 0.0)


@triton.jit
def _load_shrunk(
    shrunk: tl.tensor, rows: tl.tensor, live: tl.tensor, section: tl.tensor, rank: tl.tensor, first_rank: tl.tensor,
    HOW: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    r = first_rank + tl.arange(0, 16)
    at = shrunk + (rows[:, None] * HOW.sections + section) * (HOW.shrink_splits * HOW.max_rank) + r[None, :]
    mask = only_if(live[:, None], first_rank < rank)
    total = tl.load(at, mask, 0.0)
    for split in tl.static_range(1, tl.constexpr(HOW.shrink_splits)):
        total += tl.load(at + split * HOW.max_rank, mask, 0.0)
    return total


@triton.jit
def _load_weights(
    bias: tl.tensor, table: tl.tensor, module: tl.tensor, slot: tl.tensor, run: tl.tuple, HOW: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """What a run needs that no earlier kernel writes: B's address, rank and first 16 ranks, the gain and the shift."""
    section, offset, n, inside = run
    entry = table_entry(table, slot, module + section, HOW.modules)
    rank = tl.multiple_of(tl.load(entry + RANK).to(tl.int32), 8)
    b = as_pointer(tl.load(entry + B), bias.dtype.element_ty)
    gain, shift = tl.full(n.shape, 1.0, tl.float32), tl.zeros(n.shape, tl.float32)
    if HOW.dora:
        gains, shifts = tl.load(entry + GAIN), tl.load(entry + SHIFT)
        gain = tl.load(as_pointer(gains, tl.float32) + n, only_if(inside, gains != 0), 1.0)
        shift = tl.load(as_pointer(shifts, tl.float32) + n, only_if(inside, shifts != 0), 0.0)
    if HOW.bias:
        shift += tl.load(bias + offset + n, inside, 0.0).to(tl.float32)
    return b, rank, _load_b(b, rank, 0, n, inside), gain, shift


@triton.jit
def _load_product(y: tl.tensor, rows: tl.tensor, live: tl.tensor, run: tl.tuple, HOW: tl.constexpr) -> tl.tensor:
    _, offset, n, inside = run
    at, mask = y + rows[:, None] * (HOW.splits * HOW.width) + (offset + n)[None, :], live[:, None] & inside[None, :]
    total = tl.load(at, mask, 0.0).to(tl.float32)
    for split in tl.static_range(1, tl.constexpr(HOW.splits)):
        total += tl.load(at + split * HOW.width, mask, 0.0)
    return total


@triton.jit
def _expand_rest(
    total: tl.tensor, shrunk: tl.tensor, rows: tl.tensor, live: tl.tensor, run: tl.tuple, b: tl.tensor, rank: tl.tensor,
    HOW: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    section, _, n, inside = run
    for first_rank in range(16, rank, 16):
        factor = _load_b(b, rank, first_rank, n, inside)
        u = _load_shrunk(shrunk, rows, live, section, rank, first_rank, HOW)
        total = tl.dot(u.to(factor.dtype), factor, total, input_precision="ieee")
    return total


@triton.jit
def finish_pair(
    y: tl.tensor, shrunk: tl.tensor, bias: tl.tensor, table: tl.tensor, module: tl.tensor,
    rows: tl.tensor, live: tl.tensor, slot: tl.tensor, left: tl.tuple, right: tl.tuple,
    HOW: tl.constexpr, PDL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Two float32 blocks [tile, columns] of the layer's output.

    A run is (section, the section's first column in y, columns within the section, which of those exist).
    """
    b0, rank0, factor0, gain0, shift0 = _load_weights(bias, table, module, slot, left, HOW)
    b1, rank1, factor1, gain1, shift1 = _load_weights(bias, table, module, slot, right, HOW)
    wait(PDL)
    total0 = _load_product(y, rows, live, left, HOW)
    total1 = _load_product(y, rows, live, right, HOW)
    if HOW.shrink_splits > 0:
        u0 = _load_shrunk(shrunk, rows, live, left[0], rank0, 0, HOW)
        u1 = _load_shrunk(shrunk, rows, live, right[0], rank1, 0, HOW)
        total0 = tl.dot(u0.to(factor0.dtype), factor0, total0, input_precision="ieee")
        total1 = tl.dot(u1.to(factor1.dtype), factor1, total1, input_precision="ieee")
        total0 = _expand_rest(total0, shrunk, rows, live, left, b0, rank0, HOW)
        total1 = _expand_rest(total1, shrunk, rows, live, right, b1, rank1, HOW)
    return total0 * gain0[None, :] + shift0[None, :], total1 * gain1[None, :] + shift1[None, :]


@triton.jit(do_not_specialize=["module"])
def _store_plain(
    out: tl.tensor, y: tl.tensor, shrunk: tl.tensor, bias: tl.tensor, tiles: tl.tensor, table: tl.tensor,
    module: tl.int32, HOW: tl.constexpr, SECTION: tl.constexpr, OFFSET: tl.constexpr, WIDTH: tl.constexpr,
    TILE: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One section of y [tokens, splits, N] -> the same columns of out [tokens, N]."""
    rows, live, slot, count = load_tile(tiles, TILE, PDL)
    if count > 0:
        n0 = tl.program_id(0) * 2 * BN + tl.arange(0, BN)
        n1 = n0 + BN
        left, right = finish_pair(
            y, shrunk, bias, table, module, rows, live, slot,
            (SECTION, OFFSET, n0, n0 < WIDTH), (SECTION, OFFSET, n1, n1 < WIDTH), HOW, PDL,
        )  # fmt: skip
        at = out + rows[:, None] * HOW.width + OFFSET
        tl.store(at + n0[None, :], left, live[:, None] & (n0[None, :] < WIDTH))
        tl.store(at + n1[None, :], right, live[:, None] & (n1[None, :] < WIDTH))


def store_plain(batch: Batch, stages: Stages, out: Tensor) -> None:
    offset = 0
    for section, width in enumerate(stages.widths):
        block, warps = block_shape(batch, width)
        batch.launcher(
            _store_plain, (triton.cdiv(width, 2 * block), len(batch.tiles)), out, *stages.arguments(batch, out),
            SECTION=section, OFFSET=offset, WIDTH=width, TILE=batch.tile, BN=block, num_warps=warps, num_stages=1,
        )  # fmt: skip
        offset += width
