"""Argmax and log-sum-exp in one read of the logits, spread over enough thread blocks for a single row."""

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.primitives import release, wait


@triton.jit
def _partial_argmax(
    logits_ptr: tl.tensor, out_ptr: tl.tensor,
    FIRST_ID: tl.constexpr, V: tl.constexpr, SPAN: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """logits [rows, V] -> out [rows, parts, 3]: the maximum of SPAN logits, its id, and their sum of exponentials."""
    release(PDL)
    wait(PDL)
    part, row, n = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, BN)
    mask = (n < SPAN) & (part * SPAN + n < V)
    values = tl.where(mask, tl.load(logits_ptr + row * V + part * SPAN + n, mask, 0.0).to(tl.float32), -1e30)
    top = tl.max(values)
    at = out_ptr + (row * tl.num_programs(0) + part) * 3
    tl.store(at, top)
    tl.store(at + 1, (FIRST_ID + part * SPAN + tl.min(tl.where(values < top, BN, n))).to(tl.float32))
    tl.store(at + 2, tl.sum(tl.exp(values - top)))


@triton.jit
def _argmax_reduce(
    summaries_ptr: tl.tensor, ids_ptr: tl.tensor, logprobs_ptr: tl.tensor,
    RANKS: tl.constexpr, PARTS: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """summaries [RANKS, rows, PARTS, 3] -> ids and logprobs [rows], one warp a row."""
    release(PDL)
    wait(PDL)
    row, n = tl.program_id(0), tl.arange(0, BN)
    at = summaries_ptr + ((n // PARTS * tl.num_programs(0) + row) * PARTS + n % PARTS) * 3
    mask = n < RANKS * PARTS
    tops = tl.load(at, mask, -float("inf"))
    top = tl.max(tops)
    tl.store(ids_ptr + row, tl.min(tl.where(tops < top, 1e9, tl.load(at + 1, mask, 1e9))).to(tl.int32))
    tl.store(logprobs_ptr + row, -tl.log(tl.sum(tl.load(at + 2, mask, 0.0) * tl.exp(tops - top))))


def partial_argmax(batch: ForwardBatch, logits: Tensor, out: Tensor, first_id: int) -> None:
    (rows, width), parts = logits.shape, out.shape[1]
    span = triton.cdiv(width, parts)
    block = triton.next_power_of_2(span)
    batch.launcher(_partial_argmax, (parts, rows), logits, out, FIRST_ID=first_id, V=width, SPAN=span, BN=block)


def argmax_reduce(batch: ForwardBatch, summaries: Tensor, ids: Tensor, logprobs: Tensor) -> None:
    ranks, rows, parts, _ = summaries.shape
    block = triton.next_power_of_2(ranks * parts)
    batch.launcher(_argmax_reduce, (rows,), summaries, ids, logprobs, RANKS=ranks, PARTS=parts, BN=block, num_warps=1)
