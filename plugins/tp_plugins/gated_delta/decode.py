"""One step of the gated delta rule, whose time is that of reading each state once."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Tensors
from tp_plugins.gated_delta import GatedDeltaNet
from tp_plugins.gated_delta.kernels import (
    PENDING,
    Channels,
    DeltaConfig,
    add_pending,
    cells,
    conv_row,
    gated_norm,
    gates_of,
    head_channels,
    head_state,
    inverse_length,
    load_blocks,
    load_item,
    load_norm_weight,
    log_decay,
    silu,
    states_of,
)
from tp_plugins.primitives import only_if, opaque, prefetch_bytes, release, wait

_AHEAD = tl.constexpr(8)  # a thread block fetches into L2 the state of the sequence this far after its own


class _Window(NamedTuple):
    """The convolution of some channels, but for the new token."""

    past: tl.tuple  # the earlier inputs, the oldest first
    total: tl.tensor  # their share of the result
    last_weight: tl.tensor


@triton.jit
def _load_window(
    conv_state_ptr: tl.tensor, weight_ptr: tl.tensor, source: tl.tensor, position: tl.tensor, channels: Channels,
    CONFIG: tl.constexpr,
) -> _Window:  # fmt: skip
    weights, past = weight_ptr + (channels.column + channels.each) * CONFIG.taps, ()
    total = tl.zeros(channels.each.shape, tl.float32)
    for tap in tl.static_range(tl.constexpr(CONFIG.taps - 1)):
        at = (
            conv_row(conv_state_ptr, source, position + (tap + 1 - CONFIG.taps), CONFIG)
            + channels.column
            + channels.each
        )
        x = tl.load(at, only_if(channels.mask, source >= 0), 0.0)
        past += (x,)  # type: ignore[assignment]
        total += x.to(tl.float32) * tl.load(weights + tap, channels.mask, 0.0).to(tl.float32)
    return _Window(past, total, tl.load(weights + (CONFIG.taps - 1), channels.mask, 0.0).to(tl.float32))


@triton.jit
def _load(row_ptr: tl.tensor, channels: Channels) -> tl.tensor:
    return tl.load(row_ptr + channels.column + channels.each, channels.mask, 0.0)


@triton.jit
def _convolve(window: _Window, x: tl.tensor, PDL: tl.constexpr) -> tl.tensor:
    return opaque(silu(window.total + x.to(tl.float32) * window.last_weight), PDL)


@triton.jit
def _save_window(
    conv_state_ptr: tl.tensor, target: tl.tensor, position: tl.tensor, channels: Channels, window: _Window,
    x: tl.tensor, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    inputs = window.past + (x,)  # noqa: RUF005 - Triton cannot unpack into a tuple
    for tap in tl.static_range(tl.constexpr(CONFIG.taps)):
        at = (
            conv_row(conv_state_ptr, target, position + (tap + 1 - CONFIG.taps), CONFIG)
            + channels.column
            + channels.each
        )
        tl.store(at, inputs[tap], channels.mask)


@triton.jit
def _recall(
    x: tl.tensor, state: tl.tensor, kept: tl.tensor, keys: tl.tensor, updates: tl.tensor, weights: tl.tensor
) -> tl.tensor:
    """(kept S + keys^T weights updates)^T x"""
    scores = tl.sum(keys * x[None, :], 1) * weights
    return kept * tl.sum(state * x[:, None], 0) + tl.sum(scores[:, None] * updates, 0)


@triton.jit(do_not_specialize=["norm_module"])
def _delta_step(
    y_ptr: tl.tensor, gates_ptr: tl.tensor, conv_weight_ptr: tl.tensor, a_log_ptr: tl.tensor, dt_bias_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor, conv_state_ptr: tl.tensor, state_ptr: tl.tensor, pending_ptr: tl.tensor,
    sums_ptr: tl.tensor, out_ptr: tl.tensor, items_ptr: tl.tensor, states_ptr: tl.tensor, positions_ptr: tl.tensor,
    adapter_slots_ptr: tl.tensor, table_ptr: tl.tensor, norm_module: tl.int32, eps: tl.float32,
    CONFIG: tl.constexpr, MODULES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A thread block takes one head of one sequence, and has its state in registers before the projections end.

    The current S is never formed: S^T k and S^T q are sums over the saved one, the pending tokens and this token.
    """
    DK: tl.constexpr = CONFIG.key_dim
    DV: tl.constexpr = CONFIG.value_dim
    release(PDL)
    head, item = tl.program_id(0), load_item(items_ptr, tl.program_id(1))
    later = load_item(items_ptr, tl.minimum(tl.program_id(1) + _AHEAD, tl.num_programs(1) - 1))
    if item.left > 0:
        row, position = item.first_row, tl.load(positions_ptr + item.first_row)
        source, target = load_blocks(states_ptr, item)
        later_source, _ = load_blocks(states_ptr, later)
        old = head_state(state_ptr, pending_ptr, sums_ptr, source, head, CONFIG)
        new = head_state(state_ptr, pending_ptr, sums_ptr, target, head, CONFIG)
        qs, ks, vs = head_channels(head, CONFIG)
        at, inside = cells(old.state, ks, vs, CONFIG)
        state = tl.load(at, only_if(inside, source >= 0), 0.0, eviction_policy="evict_first")
        wanted = (tl.program_id(1) + _AHEAD < tl.num_programs(1)) & (later.left > 0) & (later_source >= 0)
        ahead = head_state(state_ptr, pending_ptr, sums_ptr, later_source, head, CONFIG)
        prefetch_bytes(ahead.state, tl.where(wanted, 4 * DK * DV, 0), PDL)
        count = position % PENDING
        if count == 0:
            state = add_pending(state, old, tl.where(source >= 0, PENDING, 0), ks, vs, CONFIG)
            tl.store(cells(new.state, ks, vs, CONFIG)[0], state, inside, eviction_policy="evict_first")
        r = tl.arange(0, PENDING)
        pending, valid = old.pending + r[:, None] * (DK + DV), (r < count)[:, None]
        keys = tl.load(pending + ks.each[None, :], valid & ks.mask[None, :], 0.0)
        updates = tl.load(pending + DK + vs.each[None, :], valid & vs.mask[None, :], 0.0)
        sums, last_sum = tl.load(old.sums + r, r < count, 0.0), tl.load(old.sums + count - 1, count > 0, 0.0)
        q_window = _load_window(conv_state_ptr, conv_weight_ptr, source, position, qs, CONFIG)
        k_window = _load_window(conv_state_ptr, conv_weight_ptr, source, position, ks, CONFIG)
        v_window = _load_window(conv_state_ptr, conv_weight_ptr, source, position, vs, CONFIG)
        a_log, dt_bias = tl.load(a_log_ptr + head), tl.load(dt_bias_ptr + head)
        adapter_slot = tl.load(adapter_slots_ptr + row)
        norm_weight = load_norm_weight(norm_weight_ptr, table_ptr, adapter_slot, norm_module, vs, MODULES)
        wait(PDL)

        y, gates = y_ptr + row * CONFIG.y_stride, gates_ptr + row * CONFIG.gates_stride + head
        q_in, k_in, v_in = _load(y, qs), _load(y, ks), _load(y, vs)
        z, b, a = _load(y + CONFIG.value_heads * DV, vs), tl.load(gates), tl.load(gates + CONFIG.value_heads)
        q, k, v = _convolve(q_window, q_in, PDL), _convolve(k_window, k_in, PDL), _convolve(v_window, v_in, PDL)
        q_scale, k_scale = inverse_length(q, 0), inverse_length(k, 0)
        total = last_sum + log_decay(a, a_log, dt_bias)
        kept, weights = tl.exp(total), tl.exp(total - sums)
        recalled = _recall(k, state, kept, keys, updates, weights)
        update = tl.sigmoid(b.to(tl.float32)) * (v - k_scale * recalled)
        out = q_scale * (_recall(q, state, kept, keys, updates, weights) + tl.sum(q * k) * k_scale * update)
        out = gated_norm(out, norm_weight, z, eps, CONFIG)
        tl.store(out_ptr + (row * CONFIG.value_heads + head) * DV + vs.each, out, vs.mask)

        tl.debug_barrier()
        tl.store(new.pending + count * (DK + DV) + ks.each, k * k_scale, ks.mask)
        tl.store(new.pending + count * (DK + DV) + DK + vs.each, update, vs.mask)
        tl.store(new.sums + count, total)
        _save_window(conv_state_ptr, target, position, qs, q_window, q_in, CONFIG)
        _save_window(conv_state_ptr, target, position, ks, k_window, k_in, CONFIG)
        _save_window(conv_state_ptr, target, position, vs, v_window, v_in, CONFIG)
    elif tl.program_id(1) == 0:
        wait(PDL)


def decode(batch: ForwardBatch, op: GatedDeltaNet, inputs: Tensors, out: Tensor) -> None:
    steps = batch.state_lists["steps"]
    batch.launcher(
        _delta_step, (op.value_heads, len(steps)), inputs["y"], gates_of(op, inputs), inputs["conv_weight"],
        inputs["A_log"], inputs["dt_bias"], inputs["norm_weight"], inputs["conv_state"], *states_of(inputs), out, steps,
        batch.states, batch.positions, batch.adapter_slots, batch.adapters.entries, op.norm_module, op.eps,
        CONFIG=DeltaConfig.of(op, inputs), MODULES=batch.adapters.modules, num_warps=4,
    )  # fmt: skip
