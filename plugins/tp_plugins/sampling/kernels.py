"""Top-k and top-p without a sort: each is a cut at some logit, which a bisection finds.

One block takes a row, and keeps each lane's two largest logits in registers. They usually settle the cut. If it lies
lower, each step of the bisection reads the row. Sums have a fixed order, so every rank draws the same token.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.primitives import release, wait

_LOG2_E, _INF = tl.constexpr(math.log2(math.e)), tl.constexpr(math.inf)
_PARTS = tl.constexpr(128)
_BLOCK = 8192


class _Row(NamedTuple):
    logits: tl.tensor
    width: tl.tensor
    largest: tl.tensor
    scale: tl.tensor  # log2(e) / temperature
    best: tl.tensor
    second: tl.tensor
    floor: tl.tensor  # the largest logit that is in neither `best` nor `second`


@triton.jit
def _load(logits: tl.tensor, width: tl.tensor, first: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    ids = first + tl.arange(0, BLOCK)
    return tl.load(logits + ids, ids < width, -_INF)


@triton.jit
def _survey(logits: tl.tensor, width: tl.tensor, temperature: tl.tensor, BLOCK: tl.constexpr) -> _Row:
    best = tl.full((BLOCK,), -_INF, tl.float32)
    second, rest = best, best
    for first in tl.range(0, width, BLOCK, loop_unroll_factor=4):
        values = _load(logits, width, first, BLOCK)
        best, values = tl.maximum(best, values), tl.minimum(best, values)
        second, rest = tl.maximum(second, values), tl.maximum(rest, tl.minimum(second, values))
    return _Row(logits, width, tl.max(best), _LOG2_E / temperature, best, second, tl.max(rest))


@triton.jit
def _weight(row: _Row, values: tl.tensor) -> tl.tensor:
    return tl.exp2((values - row.largest) * row.scale)


@triton.jit
def _tally(row: _Row, values: tl.tensor, pivot: tl.tensor, sums: tl.tuple, WEIGHTED: tl.constexpr) -> tl.tuple:
    above = values > pivot
    return (
        tl.where(above, sums[0] + (_weight(row, values) if WEIGHTED else 1.0), sums[0]),
        tl.where(above, tl.minimum(sums[1], values), sums[1]),
        tl.where(above, sums[2], tl.maximum(sums[2], values)),
    )


@triton.jit
def _divide(row: _Row, pivot: tl.tensor, WEIGHTED: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The weight or number of the logits above the pivot, the least of them, and the largest of the others."""
    BLOCK: tl.constexpr = row.best.shape[0]
    zeros = tl.zeros((BLOCK,), tl.float32)
    sums = zeros, zeros + _INF, zeros - _INF
    if pivot >= row.floor:
        sums = _tally(row, row.best, pivot, (sums[0], sums[1], zeros + row.floor), WEIGHTED)
        sums = _tally(row, row.second, pivot, sums, WEIGHTED)
    else:
        for first in tl.range(0, row.width, BLOCK, loop_unroll_factor=4):
            sums = _tally(row, _load(row.logits, row.width, first, BLOCK), pivot, sums, WEIGHTED)
    return tl.sum(sums[0]), tl.min(sums[1]), tl.max(sums[2])


@triton.jit
def _cut(row: _Row, low: tl.tensor, target: tl.tensor, WEIGHTED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The highest logit, from `low` up, at which the weight or number reaches `target`, and how many equals that takes.

    Each step moves a bound to a logit on the far side of its pivot, so none is spent on a range that holds no logit.
    """
    high, above = row.largest, 0.0
    while low < high:
        pivot = tl.where((low <= row.floor) & (row.floor < high), row.floor, 0.5 * low + 0.5 * high)
        amount, over, under = _divide(row, tl.where(pivot < high, pivot, low), WEIGHTED)
        if amount >= target:
            low = over
        else:
            high, above = under, amount
    each = _weight(row, high) if WEIGHTED else 1.0
    return high, tl.clamp(tl.ceil((target - above) / tl.maximum(each, 1e-30)), 1.0, 2.0**30).to(tl.int32)


@triton.jit
def _invert(row: _Row, cut: tl.tensor, ties: tl.tensor, noise: tl.tensor) -> tl.tensor:
    """The id at `noise` of the way through the logits above the cut and the first `ties` on it.

    Each round weighs the parts of a range of ids, and goes on into the one that holds the point.
    """
    RUN: tl.constexpr = row.best.shape[0] // _PARTS
    part, first, length = tl.arange(0, _PARTS), 0, row.width
    while length > 1:
        step = tl.cdiv(length, _PARTS)
        starts, ends = first + part * step, first + tl.minimum((part + 1) * step, length)
        above, tied = tl.zeros((_PARTS, RUN), tl.float32), tl.zeros((_PARTS, RUN), tl.int32)
        for done in tl.range(0, step, RUN, loop_unroll_factor=4):
            ids = starts[:, None] + done + tl.arange(0, RUN)[None, :]
            values = tl.load(row.logits + ids, ids < ends[:, None], -_INF)
            above += tl.where(values > cut, _weight(row, values), 0.0)
            tied += (values == cut).to(tl.int32)
        equals = tl.sum(tied, 1)
        kept = tl.minimum(tl.maximum(ties - tl.cumsum(equals) + equals, 0), equals)
        amounts = (tl.sum(above, 1) + kept * _weight(row, cut)).to(tl.float64)
        left = noise * tl.sum(amounts) - tl.cumsum(amounts) + amounts  # of the way, at each part's start
        chosen = tl.max(tl.where((amounts > 0) & (left >= 0), part, 0))
        noise = tl.sum(tl.where(part == chosen, left / tl.where(amounts > 0, amounts, 1.0), 0.0))
        ties = tl.sum(tl.where(part == chosen, kept, 0))
        first, length = first + chosen * step, tl.minimum(step, length - chosen * step)
    return first


@triton.jit(do_not_specialize=["width"])
def _draw(
    logits: tl.tensor, settings: tl.tensor, out: tl.tensor, width: tl.int32, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    release(PDL)
    wait(PDL)
    logits, settings = logits + tl.program_id(0).to(tl.int64) * width, settings + tl.program_id(0) * 4
    temperature, top_k = tl.load(settings).to(tl.float32), tl.load(settings + 1).to(tl.float32)
    top_p, noise = tl.load(settings + 2).to(tl.float32), tl.load(settings + 3)
    row = _survey(logits, width, temperature, BLOCK)
    cut, ties = tl.full((), -_INF, tl.float32), 0
    if top_k < width:
        cut, ties = _cut(row, cut, top_k, False)
    if top_p < 1:
        total = _divide(row, cut, True)[0] + ties * _weight(row, cut)
        light = row.largest + tl.log2((1 - top_p) * total / width) / row.scale  # all below it are too light to matter
        tighter, fewer = _cut(row, tl.maximum(cut, light), top_p * total, True)
        if tighter > cut or (tighter == cut and fewer < ties):
            cut, ties = tighter, fewer
    tl.store(out + tl.program_id(0), _invert(row, cut, ties, noise))


def draw(batch: ForwardBatch, logits: Tensor, settings: Tensor, out: Tensor) -> None:
    batch.launcher(_draw, (len(logits),), logits, settings, out, logits.shape[1], BLOCK=_BLOCK, num_warps=32)
