"""What the prefill and decode kernels share. A thread block always works on one value head."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins import gated_delta, state_items
from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Tensors
from tp_plugins.gated_delta import GatedDeltaNet
from tp_plugins.primitives import table_entry, weight_or_replacement

CHUNK = tl.constexpr(state_items.CHUNK)
LANES = 16  # the prefills in a step that get thread blocks of their own; a CUDA graph has room for hundreds
_L2_EPS = tl.constexpr(gated_delta.L2_EPS)


def padded(dim: int) -> int:
    return max(16, triton.next_power_of_2(dim))


def gates_of(op: GatedDeltaNet, inputs: Tensors) -> Tensor:
    """b and a, [tokens, 2 value_heads]."""
    return inputs.get("gates", inputs["y"])[:, -2 * op.value_heads :]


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

    @classmethod
    def of(cls, op: GatedDeltaNet, inputs: Tensors) -> "DeltaConfig":
        tensors = inputs["y"], gates_of(op, inputs), inputs["conv_state"], inputs["recurrent_state"]
        channels, _, taps = inputs["conv_weight"].shape
        return cls(
            op.key_heads, op.value_heads, op.key_dim, op.value_dim, padded(op.key_dim), padded(op.value_dim),
            channels, taps, triton.next_power_of_2(taps), *(tensor.stride(0) for tensor in tensors),
        )  # fmt: skip


class Channels(NamedTuple):
    """A head's q, k or v."""

    column: tl.tensor  # the first one's in y and `conv_state`, which is also its row in the convolution's weight
    each: tl.tensor  # 0, 1, 2 and so on, up to the padded size
    mask: tl.tensor


class Chunk(NamedTuple):
    """An item of the work lists `chunks` and `runs`."""

    first_row: tl.tensor
    left: tl.tensor  # the sequence's tokens in this step from there on
    sequence: tl.tensor
    done: tl.tensor  # and those before


def chunk_lanes(batch: ForwardBatch) -> int:
    """How many thread blocks divide the chunks of a head."""
    return min(len(batch.state_lists["chunks"]), len(batch.tokens) // state_items.CHUNK + LANES)


@triton.jit
def load_chunk(items_ptr: tl.tensor, index: tl.tensor) -> Chunk:
    item = items_ptr + (1 + index) * 4
    return Chunk(tl.load(item).to(tl.int64), tl.load(item + 1), tl.load(item + 2), tl.load(item + 3))


@triton.jit
def head_channels(head: tl.tensor, CONFIG: tl.constexpr) -> tuple[Channels, Channels, Channels]:
    DK: tl.constexpr = CONFIG.key_dim
    DV: tl.constexpr = CONFIG.value_dim
    KEYS: tl.constexpr = CONFIG.key_heads * DK
    i, j = tl.arange(0, tl.constexpr(CONFIG.padded_key_dim)), tl.arange(0, tl.constexpr(CONFIG.padded_value_dim))
    q = head // (CONFIG.value_heads // CONFIG.key_heads) * DK
    return (
        Channels(q, i, i < DK),
        Channels(KEYS + q, i, i < DK),
        Channels(2 * KEYS + head * DV, j, j < DV),
    )


@triton.jit
def conv_row(conv_state_ptr: tl.tensor, block: tl.tensor, position: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """The position is at least -taps."""
    row = (position + CONFIG.taps) % CONFIG.taps
    return conv_state_ptr + block.to(tl.int64) * CONFIG.conv_stride + row * CONFIG.channels


@triton.jit
def head_state(state_ptr: tl.tensor, block: tl.tensor, head: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    return state_ptr + block.to(tl.int64) * CONFIG.state_stride + head * (CONFIG.key_dim * CONFIG.value_dim)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def inverse_length(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, AXIS) + _L2_EPS)


@triton.jit
def log_decay(a: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor) -> tl.tensor:
    """-exp(A_log) softplus(a + dt_bias). Small steps make long memories, and log(1 + x) would round them away."""
    x = a.to(tl.float32) + dt_bias
    small = tl.exp(-tl.abs(x))
    log1p = tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return -tl.exp(a_log) * (tl.maximum(x, 0.0) + log1p)


@triton.jit
def load_norm_weight(
    weight_ptr: tl.tensor, table_ptr: tl.tensor, adapter_slot: tl.tensor, module: tl.tensor, MODULES: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    j = tl.arange(0, tl.constexpr(CONFIG.padded_value_dim))
    weight = weight_or_replacement(weight_ptr, table_entry(table_ptr, adapter_slot, module, MODULES))
    return tl.load(weight + j, j < CONFIG.value_dim, 0.0).to(tl.float32)
