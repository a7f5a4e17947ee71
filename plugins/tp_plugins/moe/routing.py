"""The choice of experts, the lists of each expert's tokens, and the weighted sum of their results.

An assignment is one of a token's experts. Its number, token * top_k + place, is its row in every buffer.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Tensors
from tp_plugins.moe import FusedMoe
from tp_plugins.primitives import release, wait

_LOGITS_AT_A_TIME = 8192
_COMBINE_COLUMNS = 512
_LOWEST = tl.constexpr(-(2**31))


class ExpertTile(NamedTuple):
    expert: tl.tensor
    assignments: tl.tensor
    mask: tl.tensor


@triton.jit
def count_tokens(tiles_ptr: tl.tensor, num_tiles: tl.tensor) -> tl.tensor:
    """The batch's tokens without its padding, which must not bring in experts of its own."""
    total = 0
    for first in range(0, num_tiles, 128):
        tile = first + tl.arange(0, 128)
        total += tl.sum(tl.load(tiles_ptr + tile * 4 + 1, tile < num_tiles, 0))
    return total


@triton.jit
def _ordered(logits: tl.tensor) -> tl.tensor:
    """Integers in the order of the logits. Even a row of NaN then has exactly `top_k` experts."""
    bits = (logits.to(tl.float32) + 0.0).to(tl.int32, bitcast=True)  # the sum turns -0 into 0
    return tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), _LOWEST + 1)


@triton.jit
def choose_expert(logits_ptr: tl.tensor, place: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """The expert with the `place`-th highest of one token's logits."""
    BE: tl.constexpr = triton.next_power_of_2(EXPERTS)
    e = tl.arange(0, BE)
    keys = _ordered(tl.load(logits_ptr + e, e < EXPERTS, 0.0, cache_modifier=".cg"))
    if logits_ptr.dtype.element_ty.primitive_bitwidth == 16:  # the low bits have room for the expert
        keys = (keys & -BE) | (BE - 1 - e)
    else:
        keys = keys.to(tl.int64) * BE + (BE - 1 - e)
    lowest = tl.full((), _LOWEST, keys.dtype) * (1 if keys.dtype == tl.int32 else BE)
    keys = tl.where(e < EXPERTS, keys, lowest)
    best = tl.max(keys)
    for _ in range(place):
        best = tl.max(tl.where(keys < best, keys, lowest))
    return BE - 1 - (best & (BE - 1)).to(tl.int32)


@triton.jit(do_not_specialize=["num_tiles", "num_rows"])
def _group(
    logits_ptr: tl.tensor, chosen_ptr: tl.tensor, lists_ptr: tl.tensor, counts_ptr: tl.tensor, tiles_ptr: tl.tensor,
    num_tiles: tl.int32, num_rows: tl.int32, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, BT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """logits [rows, EXPERTS] -> chosen [rows, TOP_K], -1 for padding; lists [EXPERTS, rows]; and their counts.

    A thread block takes one expert, whose place for a token is the number of logits that beat its own. That needs no
    sort and no atomics, and leaves a list in the order of the batch, where an adapter's tokens are neighbours.
    """
    release(PDL)
    expert, e = tl.program_id(0), tl.arange(0, triton.next_power_of_2(EXPERTS))[None, :]
    num_tokens, count = count_tokens(tiles_ptr, num_tiles), 0
    wait(PDL)
    for first in tl.range(0, num_rows, BT, num_stages=3):
        t = first + tl.arange(0, BT)
        real = t < num_tokens
        keys = _ordered(tl.load(logits_ptr + t[:, None] * EXPERTS + e, real[:, None] & (e < EXPERTS), 0.0))
        own = _ordered(tl.load(logits_ptr + t * EXPERTS + expert, real, 0.0))
        beaten = (keys > own[:, None] - (e < expert).to(tl.int32)) & (e < EXPERTS)
        place = tl.sum(beaten.to(tl.int32), 1)
        tl.store(chosen_ptr + t * TOP_K + place, tl.where(real, expert, -1), (place < TOP_K) & (t < num_rows))
        taken = (real & (place < TOP_K)).to(tl.int32)
        tl.store(lists_ptr + expert * num_rows + count + tl.cumsum(taken, 0) - 1, t * TOP_K + place, taken > 0)
        count += tl.sum(taken)
    tl.store(counts_ptr + expert, count)


def group(batch: ForwardBatch, logits: Tensor, chosen: Tensor, lists: Tensor, counts: Tensor) -> None:
    rows, experts = logits.shape
    batch.launcher(
        _group, (experts,), logits, chosen, lists, counts, batch.tiles, len(batch.tiles), rows, EXPERTS=experts,
        TOP_K=chosen.shape[1], BT=min(256, _LOGITS_AT_A_TIME // triton.next_power_of_2(experts)), num_warps=8,
    )  # fmt: skip


@triton.jit
def find_tile(
    lists_ptr: tl.tensor, counts_ptr: tl.tensor, num_rows: tl.tensor, index: tl.tensor, EXPERTS: tl.constexpr,
    BT: tl.constexpr,
) -> ExpertTile:  # fmt: skip
    """Tile `index`, when each list is cut into tiles of BT. Past the last one, the expert is EXPERTS or more."""
    e, t = tl.arange(0, triton.next_power_of_2(EXPERTS)), tl.arange(0, BT)
    tiles = tl.cdiv(tl.load(counts_ptr + e, e < EXPERTS, 0, cache_modifier=".cg"), BT)
    before = tl.sum(tl.where(tl.cumsum(tiles, 0) <= index, tiles * 2048 + 1, 0))  # two sums in one
    expert, at = before % 2048, (index - before // 2048) * BT + t
    mask = at < tl.load(counts_ptr + expert, expert < EXPERTS, 0, cache_modifier=".cg")
    return ExpertTile(expert, tl.load(lists_ptr + expert * num_rows + at, mask, 0, cache_modifier=".cg"), mask)


@triton.jit
def _combine(
    y_ptr: tl.tensor, logits_ptr: tl.tensor, chosen_ptr: tl.tensor, expert_scales_ptr: tl.tensor, shared_ptr: tl.tensor,
    shared_gate_ptr: tl.tensor, out_ptr: tl.tensor, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr, N: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """y [tokens, TOP_K, N] -> out [tokens, N]. The GEMM before it starts after routing, so the weights need no wait."""
    release(PDL)
    row, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BN + tl.arange(0, BN)
    place = tl.arange(0, triton.next_power_of_2(TOP_K))
    chosen = tl.load(chosen_ptr + row * TOP_K + place, place < TOP_K, -1, cache_modifier=".cg")
    logits = tl.load(logits_ptr + row * EXPERTS + chosen, chosen >= 0, 0.0, cache_modifier=".cg").to(tl.float32)
    logits = tl.where(chosen >= 0, logits, -1e30)
    top = tl.max(logits)
    if RENORMALIZE:
        rivals = logits
    else:
        e = tl.arange(0, triton.next_power_of_2(EXPERTS))
        rivals = tl.load(logits_ptr + row * EXPERTS + e, e < EXPERTS, 0.0, cache_modifier=".cg").to(tl.float32)
        rivals = tl.where(e < EXPERTS, tl.minimum(rivals, top), -1e30)  # only padding has a logit above `top`
    weights = tl.exp(logits - top) / tl.sum(tl.exp(rivals - top))
    if expert_scales_ptr is not None:
        weights *= tl.load(expert_scales_ptr + chosen, chosen >= 0, 0.0)
    wait(PDL)
    y = tl.load(y_ptr + (row * TOP_K + place[:, None]) * N + n[None, :], (chosen[:, None] >= 0) & (n[None, :] < N), 0.0)
    total = tl.sum(y * weights[:, None], 0)
    if shared_ptr is not None:
        total += tl.sigmoid(tl.load(shared_gate_ptr + row).to(tl.float32)) * tl.load(shared_ptr + row * N + n, n < N)
    tl.store(out_ptr + row * N + n, total, n < N)


def combine(batch: ForwardBatch, op: FusedMoe, inputs: Tensors, chosen: Tensor, y: Tensor, out: Tensor) -> None:
    (rows, width), logits = out.shape, inputs["router_logits"]
    batch.launcher(
        _combine, (rows, triton.cdiv(width, _COMBINE_COLUMNS)), y, logits, chosen,
        *map(inputs.get, ("expert_scales", "shared", "shared_gate")), out, EXPERTS=logits.shape[1], TOP_K=op.top_k,
        RENORMALIZE=op.renormalize, N=width, BN=_COMBINE_COLUMNS, num_warps=2,
    )  # fmt: skip
