"""Top-k and top-p without a sort: each is a threshold on the logits, which a bisection finds.

One thread block takes a row, and keeps each lane's two largest logits in registers. They usually settle the threshold.
If it lies lower, each step of the bisection reads the row. Sums have a fixed order, so all ranks sample the same token.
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


class _Source(NamedTuple):
    logits_ptr: tl.tensor
    bitmask_ptr: tl.tensor  # with no bitmasks, any pointer that is not to int32
    width: tl.tensor


class _Row(NamedTuple):
    source: _Source
    largest: tl.tensor
    scale: tl.tensor  # log2(e) / temperature
    best: tl.tensor
    second: tl.tensor
    floor: tl.tensor  # the largest logit that is in neither `best` nor `second`


class _Tally(NamedTuple):
    """For each lane, of the logits that it has seen."""

    amount_above: tl.tensor  # the pivot
    least_above: tl.tensor
    largest_below: tl.tensor


@triton.jit
def _load(source: _Source, ids: tl.tensor, inside: tl.tensor) -> tl.tensor:
    values = tl.load(source.logits_ptr + ids, inside, -_INF)
    if source.bitmask_ptr.dtype.element_ty == tl.int32:
        values = tl.where(tl.load(source.bitmask_ptr + (ids >> 5), inside, 0) >> (ids & 31) & 1 != 0, values, -_INF)
    return values


@triton.jit
def _load_block(source: _Source, first: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    ids = first + tl.arange(0, BLOCK)
    return _load(source, ids, ids < source.width)


@triton.jit
def _scan_row(source: _Source, temperature: tl.tensor, BLOCK: tl.constexpr) -> _Row:
    best = tl.full((BLOCK,), -_INF, tl.float32)
    second, rest = best, best
    for first in tl.range(0, source.width, BLOCK, loop_unroll_factor=4):
        values = _load_block(source, first, BLOCK)
        best, values = tl.maximum(best, values), tl.minimum(best, values)
        second, rest = tl.maximum(second, values), tl.maximum(rest, tl.minimum(second, values))
    return _Row(source, tl.max(best), _LOG2_E / temperature, best, second, tl.max(rest))


@triton.jit
def _weight(row: _Row, values: tl.tensor) -> tl.tensor:
    return tl.exp2((values - row.largest) * row.scale)


@triton.jit
def _tally(row: _Row, values: tl.tensor, pivot: tl.tensor, sums: _Tally, WEIGHTED: tl.constexpr) -> _Tally:
    above = values > pivot
    return _Tally(
        tl.where(above, sums.amount_above + (_weight(row, values) if WEIGHTED else 1.0), sums.amount_above),
        tl.where(above, tl.minimum(sums.least_above, values), sums.least_above),
        tl.where(above, sums.largest_below, tl.maximum(sums.largest_below, values)),
    )


@triton.jit
def _partition(row: _Row, pivot: tl.tensor, WEIGHTED: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The weight or number of the logits above the pivot, the least of them, and the largest of the others."""
    BLOCK: tl.constexpr = row.best.shape[0]
    zeros = tl.zeros((BLOCK,), tl.float32)
    sums = _Tally(zeros, zeros + _INF, zeros - _INF)
    if pivot >= row.floor:
        sums = _tally(row, row.best, pivot, _Tally(sums.amount_above, sums.least_above, zeros + row.floor), WEIGHTED)
        sums = _tally(row, row.second, pivot, sums, WEIGHTED)
    else:
        for first in tl.range(0, row.source.width, BLOCK, loop_unroll_factor=4):
            sums = _tally(row, _load_block(row.source, first, BLOCK), pivot, sums, WEIGHTED)
    return tl.sum(sums.amount_above), tl.min(sums.least_above), tl.max(sums.largest_below)


@triton.jit
def _find_threshold(
    row: _Row, low: tl.tensor, target: tl.tensor, WEIGHTED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The highest logit, from `low` up, at which the weight or number reaches `target`, and how many equals that takes.

    Each step moves a bound to a logit on the far side of its pivot, so none is spent on a range that holds no logit.
    """
    high, above = row.largest, 0.0
    while low < high:
        pivot = tl.where((low <= row.floor) & (row.floor < high), row.floor, 0.5 * low + 0.5 * high)
        amount, over, under = _partition(row, tl.where(pivot < high, pivot, low), WEIGHTED)
        if amount >= target:
            low = over
        else:
            high, above = under, amount
    each = _weight(row, high) if WEIGHTED else 1.0
    return high, tl.clamp(tl.ceil((target - above) / tl.maximum(each, 1e-30)), 1.0, 2.0**30).to(tl.int32)


@triton.jit
def _inverse_cdf(row: _Row, threshold: tl.tensor, ties: tl.tensor, noise: tl.tensor) -> tl.tensor:
    """The id at `noise` of the way through the logits above the threshold and the first `ties` on it.

    Each round weighs the parts of a range of ids, and goes on into the one that holds the point.
    """
    RUN: tl.constexpr = row.best.shape[0] // _PARTS
    part, first, length = tl.arange(0, _PARTS), 0, row.source.width
    while length > 1:
        step = tl.cdiv(length, _PARTS)
        starts, ends = first + part * step, first + tl.minimum((part + 1) * step, length)
        above, tied = tl.zeros((_PARTS, RUN), tl.float32), tl.zeros((_PARTS, RUN), tl.int32)
        for done in tl.range(0, step, RUN, loop_unroll_factor=4):
            ids = starts[:, None] + done + tl.arange(0, RUN)[None, :]
            values = _load(row.source, ids, ids < ends[:, None])
            above += tl.where(values > threshold, _weight(row, values), 0.0)
            tied += (values == threshold).to(tl.int32)
        equals = tl.sum(tied, 1)
        kept = tl.minimum(tl.maximum(ties - tl.cumsum(equals) + equals, 0), equals)
        amounts = (tl.sum(above, 1) + kept * _weight(row, threshold)).to(tl.float64)
        left = noise * tl.sum(amounts) - tl.cumsum(amounts) + amounts  # of the way, at each part's start
        chosen = tl.max(tl.where((amounts > 0) & (left >= 0), part, 0))
        noise = tl.sum(tl.where(part == chosen, left / tl.where(amounts > 0, amounts, 1.0), 0.0))
        ties = tl.sum(tl.where(part == chosen, kept, 0))
        first, length = first + chosen * step, tl.minimum(step, length - chosen * step)
    return first


@triton.jit(do_not_specialize=["width"])
def _sample(
    logits_ptr: tl.tensor, settings_ptr: tl.tensor, bitmasks_ptr: tl.tensor, out_ptr: tl.tensor, width: tl.int32,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """logits [rows, width] and settings [rows, 6] -> out [rows]."""
    release(PDL)
    wait(PDL)
    logits_ptr += tl.program_id(0).to(tl.int64) * width
    settings_ptr += tl.program_id(0) * 6
    temperature, top_k = tl.load(settings_ptr).to(tl.float32), tl.load(settings_ptr + 1).to(tl.float32)
    top_p, noise = tl.load(settings_ptr + 2).to(tl.float32), tl.load(settings_ptr + 3)
    min_p, bitmask = tl.load(settings_ptr + 4).to(tl.float32), tl.load(settings_ptr + 5).to(tl.int32)
    row = _scan_row(_Source(logits_ptr, bitmasks_ptr + bitmask * tl.cdiv(width, 32), width), temperature, BLOCK)
    threshold, ties = tl.full((), -_INF, tl.float32), 0
    if top_k < width:
        threshold, ties = _find_threshold(row, threshold, top_k, False)
    if top_p < 1:
        total = _partition(row, threshold, True)[0] + ties * _weight(row, threshold)
        light = row.largest + tl.log2((1 - top_p) * total / width) / row.scale  # all below it are too light to matter
        tighter, fewer = _find_threshold(row, tl.maximum(threshold, light), top_p * total, True)
        if tighter > threshold or (tighter == threshold and fewer < ties):
            threshold, ties = tighter, fewer
    if min_p > 0:
        least = row.largest + tl.log2(min_p) / row.scale
        if least > threshold:
            threshold, ties = least, width
    tl.store(out_ptr + tl.program_id(0), _inverse_cdf(row, threshold, ties, noise))


def sample(batch: ForwardBatch, logits: Tensor, settings: Tensor, bitmasks: Tensor | None, out: Tensor) -> None:
    batch.launcher(
        _sample, (len(logits),), logits, settings, logits if bitmasks is None else bitmasks, out, logits.shape[1],
        BLOCK=_BLOCK, num_warps=32,
    )  # fmt: skip
