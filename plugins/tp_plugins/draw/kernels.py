"""Top-k and top-p without a sort: each is a cut at some logit, which a bisection finds in a dozen reads of the row.

One block takes a row. Its sums have a fixed order, so every rank draws the same token.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import Batch
from tp_plugins.primitives import release, wait

_LOG2_E = tl.constexpr(math.log2(math.e))
_LOWEST, _HIGHEST = tl.constexpr(-(2**31) + 1), tl.constexpr(2**31 - 1)
_BLOCK = 4096


@triton.jit
def _flip(bits: tl.tensor) -> tl.tensor:
    """From a float's bits to a key, an integer that sorts as the float does, and back."""
    return bits ^ ((bits >> 31) & _HIGHEST)


@triton.jit
def _weight(keys: tl.tensor, row: tl.tuple) -> tl.tensor:
    return tl.exp2((_flip(keys).to(tl.float32, bitcast=True) - row[2]) * row[3])


@triton.jit
def _load_keys(row: tl.tuple, first: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Ids and their keys. `row` is (logits, V, the largest logit, log2(e) / temperature)."""
    ids = first + tl.arange(0, BLOCK)
    logits = tl.load(row[0] + ids, ids < row[1], -float("inf"))
    return ids, _flip(tl.where(logits == 0, 0.0, logits).to(tl.int32, bitcast=True))


@triton.jit
def _cut(
    row: tl.tuple, low: tl.tensor, high: tl.tensor, target: tl.tensor, WEIGHTED: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The highest key such that those from it up reach `target`, in weight or in number, and how many of it it takes.

    Each read also finds the keys on both sides of its pivot, so no read is spent on a range that holds none.
    """
    above = 0.0
    while low < high:
        pivot = ((low.to(tl.int64) + high + 1) >> 1).to(tl.int32)
        amounts = tl.zeros((BLOCK,), tl.float32)
        over, under = tl.full((BLOCK,), _HIGHEST, tl.int32), tl.full((BLOCK,), _LOWEST, tl.int32)
        for first in tl.range(0, row[1], BLOCK, num_stages=3):
            _, keys = _load_keys(row, first, BLOCK)
            amounts += tl.where(keys >= pivot, _weight(keys, row) if WEIGHTED else 1.0, 0.0)
            over = tl.where(keys >= pivot, tl.minimum(over, keys), over)
            under = tl.where(keys >= pivot, under, tl.maximum(under, keys))
        amount = tl.sum(amounts)
        if amount >= target:
            low = tl.min(over)
        else:
            high, above = tl.max(under), amount
    each = _weight(low, row) if WEIGHTED else 1.0
    return low, tl.clamp(tl.ceil((target - above) / tl.maximum(each, 1e-30)), 1.0, 2.0**30).to(tl.int32)


@triton.jit
def _kept(
    row: tl.tuple, first: tl.tensor, cut: tl.tensor, ties: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Ids, their weights above the cut and for the first `ties` on it, and how many of those are still to come."""
    ids, keys = _load_keys(row, first, BLOCK)
    tied = (keys == cut).to(tl.int32)
    count = tl.sum(tied)
    if ties <= 0:
        tied *= 0
    elif count > ties:
        tied = tl.where(tl.cumsum(tied) <= ties, tied, 0)
    return ids, tl.where((keys > cut) | (tied > 0), _weight(keys, row), 0.0), ties - count


@triton.jit
def _total(row: tl.tuple, cut: tl.tensor, ties: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    above, tied = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for first in tl.range(0, row[1], BLOCK, num_stages=3):
        _, keys = _load_keys(row, first, BLOCK)
        above += tl.where(keys > cut, _weight(keys, row), 0.0)
        tied += (keys == cut).to(tl.int32)
    return tl.sum(above) + tl.minimum(tl.sum(tied), ties) * _weight(cut, row)


@triton.jit(do_not_specialize=["width"])
def _draw(
    logits: tl.tensor, settings: tl.tensor, out: tl.tensor, width: tl.int32, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    release(PDL)
    wait(PDL)
    logits, settings = logits + tl.program_id(0).to(tl.int64) * width, settings + tl.program_id(0) * 4
    temperature, top_k = tl.load(settings).to(tl.float32), tl.load(settings + 1).to(tl.float32)
    top_p, noise = tl.load(settings + 2).to(tl.float32), tl.load(settings + 3)
    highs, lows = tl.full((BLOCK,), _LOWEST, tl.int32), tl.full((BLOCK,), _HIGHEST, tl.int32)
    for first in tl.range(0, width, BLOCK, num_stages=3):
        ids, keys = _load_keys((logits, width), first, BLOCK)
        highs, lows = tl.maximum(highs, keys), tl.where(ids < width, tl.minimum(lows, keys), lows)
    high, cut, ties = tl.max(highs), tl.min(lows), width
    row = logits, width, _flip(high).to(tl.float32, bitcast=True), _LOG2_E / temperature
    if top_k < width:
        cut, ties = _cut(row, cut, high, top_k, False, BLOCK)
    if top_p < 1:
        tighter, fewer = _cut(row, cut, high, top_p * _total(row, cut, ties, BLOCK), True, BLOCK)
        cut, ties = tighter, tl.where(tighter == cut, tl.minimum(ties, fewer), fewer)
    # Walk up to the point. Where rounding leaves it past the end, the last id with any weight takes it.
    left, chosen, first = noise * _total(row, cut, ties, BLOCK), 0, 0
    while first < width and left >= 0:
        ids, weights, ties = _kept(row, first, cut, ties, BLOCK)
        amount, first = tl.sum(weights), first + BLOCK
        chosen = tl.maximum(chosen, tl.max(tl.where(weights > 0, ids, 0)))
        if amount > left:
            passed = (tl.cumsum(weights) > left.to(tl.float32)) & (weights > 0)
            chosen = tl.min(tl.where(passed, ids, chosen))
        left -= amount
    tl.store(out + tl.program_id(0), chosen)


def draw(batch: Batch, logits: Tensor, settings: Tensor, out: Tensor) -> None:
    batch.launcher(_draw, (len(logits),), logits, settings, out, logits.shape[1], BLOCK=_BLOCK, num_warps=16)
