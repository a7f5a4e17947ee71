"""What the prefill and decode kernels share."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins import gated_delta, state_items
from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Tensors
from tp_plugins.gated_delta import GatedDeltaNet
from tp_plugins.primitives import only_if, table_entry, weight_or_replacement

CHUNK, PENDING = tl.constexpr(state_items.CHUNK), tl.constexpr(gated_delta.PENDING)
LANES = 16  # the prefills in a step that get thread blocks of their own; a CUDA graph has room for hundreds
_L2_EPS = tl.constexpr(gated_delta.L2_EPS)


def gates_of(op: GatedDeltaNet, inputs: Tensors) -> Tensor:
    """b and a, [tokens, 2 value_heads]."""
    return inputs.get("gates", inputs["y"])[:, -2 * op.value_heads :]


def states_of(inputs: Tensors) -> tuple[Tensor, ...]:
    return inputs["recurrent_state"], inputs["pending"], inputs["pending_sums"]


def chunk_lanes(batch: ForwardBatch) -> int:
    """How many thread blocks divide the chunks of a head."""
    return min(len(batch.state_lists["chunks"]), len(batch.tokens) // state_items.CHUNK + LANES)


class DeltaConfig(NamedTuple):
    """The compile-time constants of the kernels."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    padded_key_dim: int
    padded_value_dim: int
    channels: int  # of the convolution
    taps: int
    padded_taps: int
    y_stride: int  # between tokens
    gates_stride: int
    conv_stride: int  # between blocks
    state_stride: int
    pending_stride: int
    sums_stride: int

    @classmethod
    def of(cls, op: GatedDeltaNet, inputs: Tensors) -> "DeltaConfig":
        dims, taps = (op.key_dim, op.value_dim), inputs["conv_weight"].shape[2]
        tensors = inputs["y"], gates_of(op, inputs), inputs["conv_state"], *states_of(inputs)
        padded = [max(16, triton.next_power_of_2(dim)) for dim in dims]
        sizes = op.key_heads, op.value_heads, *dims, *padded, op.channels, taps, triton.next_power_of_2(taps)
        return cls(*sizes, *(tensor.stride(0) for tensor in tensors))


class Item(NamedTuple):
    """Of a work list in state_items.py."""

    first_row: tl.tensor
    left: tl.tensor  # the sequence's tokens in this step from there on
    sequence: tl.tensor
    done: tl.tensor  # and those before


class Channels(NamedTuple):
    """A head's q, k or v."""

    column: tl.tensor  # the head's first in y and `conv_state`, which is also its row in the convolution's weight
    each: tl.tensor  # within the head
    mask: tl.tensor


class HeadState(NamedTuple):
    """Pointers to one head's part of a block."""

    state: tl.tensor
    pending: tl.tensor
    sums: tl.tensor


@triton.jit
def load_item(items_ptr: tl.tensor, index: tl.tensor) -> Item:
    item = items_ptr + index * 4
    return Item(tl.load(item).to(tl.int64), tl.load(item + 1), tl.load(item + 2), tl.load(item + 3))


@triton.jit
def load_blocks(states_ptr: tl.tensor, item: Item) -> tuple[tl.tensor, tl.tensor]:
    """The source, which is -1 for zeros, and the target."""
    at = states_ptr + 2 * item.sequence
    return tl.load(at).to(tl.int64), tl.load(at + 1).to(tl.int64)


@triton.jit
def head_channels(head: tl.tensor, CONFIG: tl.constexpr) -> tuple[Channels, Channels, Channels]:
    """Those of a value head."""
    DK: tl.constexpr = CONFIG.key_dim
    DV: tl.constexpr = CONFIG.value_dim
    KEYS: tl.constexpr = CONFIG.key_heads * DK
    i, j = tl.arange(0, tl.constexpr(CONFIG.padded_key_dim)), tl.arange(0, tl.constexpr(CONFIG.padded_value_dim))
    q = head // (CONFIG.value_heads // CONFIG.key_heads) * DK
    return Channels(q, i, i < DK), Channels(KEYS + q, i, i < DK), Channels(2 * KEYS + head * DV, j, j < DV)


@triton.jit
def conv_row(conv_state_ptr: tl.tensor, block: tl.tensor, position: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """The position is at least -taps."""
    return conv_state_ptr + block * CONFIG.conv_stride + (position + CONFIG.taps) % CONFIG.taps * CONFIG.channels


@triton.jit
def head_state(
    state_ptr: tl.tensor, pending_ptr: tl.tensor, sums_ptr: tl.tensor, block: tl.tensor, head: tl.tensor,
    CONFIG: tl.constexpr,
) -> HeadState:  # fmt: skip
    return HeadState(
        state_ptr + block * CONFIG.state_stride + head * (CONFIG.key_dim * CONFIG.value_dim),
        pending_ptr + block * CONFIG.pending_stride + head * (PENDING * (CONFIG.key_dim + CONFIG.value_dim)),
        sums_ptr + block * CONFIG.sums_stride + head * PENDING,
    )


@triton.jit
def cells(state_ptr: tl.tensor, ks: Channels, vs: Channels, CONFIG: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Pointers into S, and their mask."""
    return state_ptr + ks.each[:, None] * CONFIG.value_dim + vs.each[None, :], ks.mask[:, None] & vs.mask[None, :]


@triton.jit
def add_pending(
    state: tl.tensor, saved: HeadState, count: tl.tensor, ks: Channels, vs: Channels, CONFIG: tl.constexpr
) -> tl.tensor:
    """S after the first `count` pending tokens."""
    last = tl.load(saved.sums + count - 1, count > 0, 0.0)
    state *= tl.exp(last)
    k = tl.load(saved.pending + ks.each, only_if(ks.mask, count > 0), 0.0)
    u = tl.load(saved.pending + CONFIG.key_dim + vs.each, only_if(vs.mask, count > 0), 0.0)
    g = tl.load(saved.sums, count > 0, 0.0)
    for row in tl.range(1, count + 1, num_stages=1):  # it loads a row ahead
        key, update = k.to(tl.float32), u * tl.exp(last - g)
        at = saved.pending + row * (CONFIG.key_dim + CONFIG.value_dim)
        k = tl.load(at + ks.each, only_if(ks.mask, row < count), 0.0)
        u = tl.load(at + CONFIG.key_dim + vs.each, only_if(vs.mask, row < count), 0.0)
        g = tl.load(saved.sums + row, row < count, 0.0)
        state += key[:, None] * update[None, :]
    return state


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def inverse_length(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, AXIS) + _L2_EPS)


@triton.jit
def log_decay(a: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor) -> tl.tensor:
    """g. Long memories come from a small softplus, which log(1 + x) would round away."""
    x = a.to(tl.float32) + dt_bias
    small = tl.exp(-tl.abs(x))
    log1p = tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return -tl.exp(a_log) * (tl.maximum(x, 0.0) + log1p)


@triton.jit
def load_norm_weight(
    weight_ptr: tl.tensor, table_ptr: tl.tensor, adapter_slot: tl.tensor, module: tl.tensor, vs: Channels,
    MODULES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    weight = weight_or_replacement(weight_ptr, table_entry(table_ptr, adapter_slot, module, MODULES))
    return tl.load(weight + vs.each, vs.mask, 0.0).to(tl.float32)


@triton.jit
def gated_norm(x: tl.tensor, weight: tl.tensor, z: tl.tensor, eps: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Over the last axis of S^T q. That lacks its factor of key_dim ** -0.5, which only epsilon would notice."""
    mean_square = tl.sum(x * x, -1, keep_dims=True) / CONFIG.value_dim
    return x * tl.rsqrt(mean_square + eps * CONFIG.key_dim) * weight * silu(z.to(tl.float32))
