"""One step of the gated delta rule, whose time is that of reading and writing each state once."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Tensors
from tp_plugins.gated_delta import GatedDeltaNet
from tp_plugins.gated_delta.kernels import (
    Channels,
    DeltaConfig,
    conv_row,
    gates_of,
    head_channels,
    head_state,
    inverse_length,
    load_norm_weight,
    log_decay,
    silu,
)
from tp_plugins.primitives import only_if, opaque, release, wait

_WARPS = 4
_EVICT = "evict_first"
_OPTIONS = {}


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


@triton.jit(do_not_specialize=["norm_module"])
def _delta_step(
    y_ptr: tl.tensor, gates_ptr: tl.tensor, conv_weight_ptr: tl.tensor, a_log_ptr: tl.tensor, dt_bias_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor, conv_state_ptr: tl.tensor, state_ptr: tl.tensor, out_ptr: tl.tensor,
    items_ptr: tl.tensor, states_ptr: tl.tensor, positions_ptr: tl.tensor, adapter_slots_ptr: tl.tensor,
    table_ptr: tl.tensor, norm_module: tl.int32, eps: tl.float32, CONFIG: tl.constexpr, MODULES: tl.constexpr,
    EVICT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A thread block takes one head of one sequence, and has its state in registers before the projections end.

    The output is computed from the old state and the update, so one pass over the state gives S^T k and S^T q.
    """
    DV: tl.constexpr = CONFIG.value_dim
    release(PDL)
    head, item = tl.program_id(0), items_ptr + tl.program_id(1) * 4
    row, count, sequence = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    if count > 0:
        source, target = tl.load(states_ptr + 2 * sequence), tl.load(states_ptr + 2 * sequence + 1)
        position = tl.load(positions_ptr + row)
        qs, ks, vs = head_channels(head, CONFIG)
        cells, inside = ks.each[:, None] * DV + vs.each[None, :], ks.mask[:, None] & vs.mask[None, :]
        old = head_state(state_ptr, source, head, CONFIG) + cells
        state = tl.load(old, only_if(inside, source >= 0), 0.0, eviction_policy=EVICT)
        q_window = _load_window(conv_state_ptr, conv_weight_ptr, source, position, qs, CONFIG)
        k_window = _load_window(conv_state_ptr, conv_weight_ptr, source, position, ks, CONFIG)
        v_window = _load_window(conv_state_ptr, conv_weight_ptr, source, position, vs, CONFIG)
        a_log, dt_bias = tl.load(a_log_ptr + head), tl.load(dt_bias_ptr + head)
        adapter_slot = tl.load(adapter_slots_ptr + row)
        norm_weight = load_norm_weight(norm_weight_ptr, table_ptr, adapter_slot, norm_module, MODULES, CONFIG)
        wait(PDL)

        y, gates = y_ptr + row.to(tl.int64) * CONFIG.y_stride, gates_ptr + row.to(tl.int64) * CONFIG.gates_stride + head
        q_in, k_in, v_in = _load(y, qs), _load(y, ks), _load(y, vs)
        z = _load(y + CONFIG.value_heads * DV, vs)
        b, a = tl.load(gates), tl.load(gates + CONFIG.value_heads)
        q, k, v = _convolve(q_window, q_in, PDL), _convolve(k_window, k_in, PDL), _convolve(v_window, v_in, PDL)
        q_scale, k_scale = inverse_length(q, 0) * CONFIG.key_dim**-0.5, inverse_length(k, 0)
        decay = tl.exp(log_decay(a, a_log, dt_bias))
        recalled, answer = tl.sum(state * k[:, None], 0), tl.sum(state * q[:, None], 0)
        update = k_scale * tl.sigmoid(b.to(tl.float32)) * (v - decay * k_scale * recalled)
        out = q_scale * (decay * answer + tl.sum(q * k) * update)
        out *= tl.rsqrt(tl.sum(out * out) / DV + eps) * norm_weight * silu(z.to(tl.float32))
        tl.store(out_ptr + (row.to(tl.int64) * CONFIG.value_heads + head) * DV + vs.each, out, vs.mask)

        new = head_state(state_ptr, target, head, CONFIG) + cells
        tl.store(new, decay * state + k[:, None] * update[None, :], inside, eviction_policy=EVICT)
        _save_window(conv_state_ptr, target, position, qs, q_window, q_in, CONFIG)
        _save_window(conv_state_ptr, target, position, ks, k_window, k_in, CONFIG)
        _save_window(conv_state_ptr, target, position, vs, v_window, v_in, CONFIG)
    elif tl.program_id(1) == 0:
        wait(PDL)


def decode(batch: ForwardBatch, op: GatedDeltaNet, inputs: Tensors, out: Tensor) -> None:
    steps = batch.state_lists["steps"]
    batch.launcher(
        _delta_step, (op.value_heads, len(steps)), inputs["y"], gates_of(op, inputs),
        inputs["conv_weight"], inputs["A_log"], inputs["dt_bias"], inputs["norm_weight"], inputs["conv_state"],
        inputs["recurrent_state"], out, steps, batch.states, batch.positions, batch.adapter_slots,
        batch.adapters.entries, op.norm_module, op.eps, CONFIG=DeltaConfig.of(op, inputs),
        MODULES=batch.adapters.modules, EVICT=_EVICT, num_warps=_WARPS, **_OPTIONS,
    )  # fmt: skip
