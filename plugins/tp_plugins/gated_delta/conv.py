"""The causal convolution of a prefill, with SiLU and the L2 norms of q and k."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Tensors
from tp_plugins.gated_delta.kernels import (
    CHUNK,
    DeltaConfig,
    Item,
    chunk_lanes,
    conv_row,
    inverse_length,
    load_blocks,
    load_item,
    silu,
)
from tp_plugins.primitives import release, wait

_OPTIONS = {"num_warps": 4, "num_stages": 1}
_ROWS = 32


class _Inputs(NamedTuple):
    """Where a sequence's inputs are, for some channels."""

    y: tl.tensor  # points to those of its first token in this step
    conv_state: tl.tensor
    source: tl.tensor
    start: tl.tensor  # that token's position
    each: tl.tensor
    mask: tl.tensor


@triton.jit
def _load_inputs(inputs: _Inputs, t: tl.tensor, valid: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """[t, channels]. Tokens count from the sequence's first in this step, so the saved ones are negative."""
    saved = conv_row(inputs.conv_state, inputs.source, inputs.start + t, CONFIG)
    rows = tl.where(t >= 0, inputs.y + t.to(tl.int64) * CONFIG.y_stride, saved)
    mask = (valid & (t >= tl.where(inputs.source >= 0, -CONFIG.taps, 0)))[:, None] & inputs.mask
    return tl.load(rows[:, None] + inputs.each, mask, 0.0)


@triton.jit
def _convolve_head(
    inputs: _Inputs, chunk: Item, weights_ptr: tl.tensor, out_ptr: tl.tensor, target: tl.tensor,
    unit_length: tl.tensor, CONFIG: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Only a sequence's first chunk reads its `conv_state`, so that chunk also writes the new one."""
    TAPS: tl.constexpr = CONFIG.taps
    weights = ()
    for tap in tl.static_range(TAPS):
        weights += (tl.load(weights_ptr + inputs.each * TAPS + tap, inputs.mask, 0.0).to(tl.float32),)  # type: ignore[assignment]
    for start in range(0, tl.minimum(chunk.left, CHUNK), ROWS):
        t = start + tl.arange(0, ROWS)
        total = tl.zeros((ROWS, inputs.each.shape[1]), tl.float32)
        for tap in tl.static_range(TAPS):
            total += weights[tap] * _load_inputs(inputs, chunk.done + t + (tap + 1 - TAPS), t < chunk.left, CONFIG)
        total = silu(total)
        if unit_length:
            total *= inverse_length(total, 1)[:, None]
        out = out_ptr + (chunk.first_row + t[:, None]) * CONFIG.channels + inputs.each
        tl.store(out, total, (t < chunk.left)[:, None] & inputs.mask)
    if chunk.done == 0:
        last = chunk.left - TAPS + tl.arange(0, tl.constexpr(CONFIG.padded_taps))
        x = _load_inputs(inputs, last, last < chunk.left, CONFIG)
        tl.debug_barrier()
        rows = conv_row(inputs.conv_state, target, inputs.start + last, CONFIG)
        tl.store(rows[:, None] + inputs.each, x, (last < chunk.left)[:, None] & inputs.mask)


@triton.jit
def _convolve_chunks(
    y_ptr: tl.tensor, weight_ptr: tl.tensor, conv_state_ptr: tl.tensor, mixed_ptr: tl.tensor, items_ptr: tl.tensor,
    states_ptr: tl.tensor, positions_ptr: tl.tensor, CONFIG: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The first `channels` columns of y -> mixed [tokens, channels]. A thread block takes a head of q, k or v."""
    DK: tl.constexpr = CONFIG.key_dim
    DV: tl.constexpr = CONFIG.value_dim
    release(PDL)
    keys = tl.minimum(tl.program_id(0), 2 * CONFIG.key_heads)
    column, is_key = keys * DK + (tl.program_id(0) - keys) * DV, keys < 2 * CONFIG.key_heads
    each = tl.arange(0, tl.constexpr(max(CONFIG.padded_key_dim, CONFIG.padded_value_dim)))[None, :]
    mask = each < (DK if DK == DV else tl.where(is_key, DK, DV))
    wait(PDL)
    for index in range(tl.program_id(1), tl.load(items_ptr), tl.num_programs(1)):
        chunk = load_item(items_ptr, 1 + index)
        source, target = load_blocks(states_ptr, chunk)
        first_row = chunk.first_row - chunk.done
        start = tl.load(positions_ptr + first_row)
        inputs = _Inputs(
            y_ptr + first_row * CONFIG.y_stride + column, conv_state_ptr + column, source, start, each, mask
        )
        _convolve_head(
            inputs, chunk, weight_ptr + column * CONFIG.taps, mixed_ptr + column, target, is_key, CONFIG, ROWS
        )


def convolve(batch: ForwardBatch, config: DeltaConfig, inputs: Tensors, mixed: Tensor) -> None:
    batch.launcher(
        _convolve_chunks, (2 * config.key_heads + config.value_heads, chunk_lanes(batch)), inputs["y"],
        inputs["conv_weight"], inputs["conv_state"], mixed, batch.state_lists["chunks"], batch.states, batch.positions,
        CONFIG=config, ROWS=_ROWS, **_OPTIONS,
    )  # fmt: skip
