"""Argmax and log-sum-exp in one read of the logits, spread over enough blocks for a single row."""

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.primitives import release, wait


@triton.jit
def _summarise(
    logits: tl.tensor, out: tl.tensor,
    FIRST_ID: tl.constexpr, V: tl.constexpr, SPAN: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    release(PDL)
    wait(PDL)
    part, row, n = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, BN)
    inside = (n < SPAN) & (part * SPAN + n < V)
    values = tl.where(inside, tl.load(logits + row * V + part * SPAN + n, inside, 0.0).to(tl.float32), -1e30)
    top = tl.max(values)
    at = out + (row * tl.num_programs(0) + part) * 3
    tl.store(at, top)
    tl.store(at + 1, (FIRST_ID + part * SPAN + tl.min(tl.where(values < top, BN, n))).to(tl.float32))
    tl.store(at + 2, tl.sum(tl.exp(values - top)))


@triton.jit
def _pick(
    summaries: tl.tensor, ids: tl.tensor, logprobs: tl.tensor,
    RANKS: tl.constexpr, PARTS: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    release(PDL)
    wait(PDL)
    row, n = tl.program_id(0), tl.arange(0, BN)
    at, inside = summaries + ((n // PARTS * tl.num_programs(0) + row) * PARTS + n % PARTS) * 3, n < RANKS * PARTS
    tops = tl.load(at, inside, -float("inf"))
    top = tl.max(tops)
    tl.store(ids + row, tl.min(tl.where(tops < top, 1e9, tl.load(at + 1, inside, 1e9))).to(tl.int32))
    tl.store(logprobs + row, -tl.log(tl.sum(tl.load(at + 2, inside, 0.0) * tl.exp(tops - top))))


def summarise(batch: ForwardBatch, logits: Tensor, out: Tensor, first_id: int) -> None:
    (rows, width), parts = logits.shape, out.shape[1]
    span = triton.cdiv(width, parts)
    batch.launcher(
        _summarise, (parts, rows), logits, out, FIRST_ID=first_id, V=width, SPAN=span, BN=triton.next_power_of_2(span)
    )


def pick(batch: ForwardBatch, summaries: Tensor, ids: Tensor, logprobs: Tensor) -> None:
    ranks, rows, parts, _ = summaries.shape
    block = triton.next_power_of_2(ranks * parts)
    batch.launcher(_pick, (rows,), summaries, ids, logprobs, RANKS=ranks, PARTS=parts, BN=block, num_warps=1)
