"""The gated delta rule in chunks, which turns it into matrix products (Yang et al., arXiv:2412.06464).

Within a chunk, let g be the running sum of the log decays, D[i, j] = exp(g[i] - g[j]) for j <= i, and S the state
before the chunk. Then

    T = (I + strictly_lower(beta K K^T * D))^-1 beta     P = Q K^T * D
    U = T (V - exp(g) K S)                               what each token writes to the state
    O = exp(g) Q S + P U                                 S' = exp(g[-1]) S + K^T (exp(g[-1] - g) U)

`_solve_chunks` computes T and P, which do not depend on S, for all chunks at once. `_scan_chunks` does the rest.
"""

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Tensors
from tp_plugins.gated_delta import GatedDeltaNet
from tp_plugins.gated_delta.conv import convolve
from tp_plugins.gated_delta.kernels import (
    CHUNK,
    LANES,
    Channels,
    DeltaConfig,
    chunk_lanes,
    gates_of,
    head_channels,
    head_state,
    load_chunk,
    load_norm_weight,
    log_decay,
    silu,
)
from tp_plugins.primitives import only_if, release, wait

_LEVELS = tl.constexpr(CHUNK.value.bit_length() - 1)
_SOLVE = {"num_warps": 4, "num_stages": 1}
_SCAN = {"num_warps": 8}
_STAGES = 2


@triton.jit
def _load_head(row_ptrs: tl.tensor, valid: tl.tensor, channels: Channels) -> tl.tensor:
    at = row_ptrs[:, None] + channels.column + channels.each[None, :]
    return tl.load(at, valid[:, None] & channels.mask[None, :], 0.0)


@triton.jit
def _invert(lower: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """(I + lower)^-1, by inverting diagonal blocks of twice the size at each level.

    The power series would take as many products, but its terms overflow when keys are alike. Here no entry exceeds 1,
    so float16 serves for 16-bit models.
    """
    NARROW: tl.constexpr = tl.float32 if DTYPE.primitive_bitwidth == 32 else tl.float16
    t = tl.arange(0, CHUNK)
    apart = t[:, None] ^ t[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    negated = (-lower).to(NARROW)
    for level in tl.static_range(1, _LEVELS):
        blocks, corners = inverse.to(NARROW), tl.where(apart >> level == 1, negated, 0.0).to(NARROW)
        left = tl.dot(blocks, corners, input_precision="tf32x3")
        inverse = tl.dot(left.to(NARROW), blocks, inverse, input_precision="tf32x3")
    return inverse


@triton.jit
def _solve_chunks(
    mixed_ptr: tl.tensor, gates_ptr: tl.tensor, a_log_ptr: tl.tensor, dt_bias_ptr: tl.tensor, factors_ptr: tl.tensor,
    sums_ptr: tl.tensor, items_ptr: tl.tensor, CONFIG: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """-> the rows of T and P in factors [tokens, value_heads, 2, CHUNK], and g in sums [tokens, value_heads]."""
    release(PDL)
    head, t = tl.program_id(0), tl.arange(0, CHUNK)
    qs, ks, _ = head_channels(head, CONFIG)
    wait(PDL)
    for index in range(tl.program_id(1), tl.load(items_ptr), tl.num_programs(1)):
        chunk = load_chunk(items_ptr, index)
        rows, valid = chunk.first_row + t, t < chunk.left
        mixed, gates = mixed_ptr + rows * CONFIG.channels, gates_ptr + rows * CONFIG.gates_stride + head
        q, k = _load_head(mixed, valid, qs), _load_head(mixed, valid, ks)
        b, a = tl.load(gates, valid, 0.0), tl.load(gates + CONFIG.value_heads, valid, 0.0)
        beta = tl.sigmoid(b.to(tl.float32))
        g = tl.cumsum(log_decay(a, tl.load(a_log_ptr + head), tl.load(dt_bias_ptr + head)))
        tl.store(sums_ptr + rows * CONFIG.value_heads + head, g, valid)
        decays = tl.exp(tl.where(t[:, None] >= t[None, :], g[:, None] - g[None, :], float("-inf")))
        out = factors_ptr + (rows[:, None] * CONFIG.value_heads + head) * (2 * CHUNK) + t[None, :]
        tl.store(out + CHUNK, tl.dot(q, tl.trans(k), input_precision="tf32x3") * decays, valid[:, None])
        overlaps = tl.dot(k, tl.trans(k), input_precision="tf32x3") * decays * beta[:, None]
        inverse = _invert(tl.where(t[:, None] > t[None, :], overlaps, 0.0), k.dtype)
        tl.store(out, inverse * beta[None, :], valid[:, None])


@triton.jit(do_not_specialize=["norm_module"])
def _scan_chunks(
    y_ptr: tl.tensor, mixed_ptr: tl.tensor, factors_ptr: tl.tensor, sums_ptr: tl.tensor, norm_weight_ptr: tl.tensor,
    state_ptr: tl.tensor, out_ptr: tl.tensor, items_ptr: tl.tensor, states_ptr: tl.tensor, adapter_slots_ptr: tl.tensor,
    table_ptr: tl.tensor, norm_module: tl.int32, eps: tl.float32, CONFIG: tl.constexpr, MODULES: tl.constexpr,
    STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A thread block carries one head's state through one sequence, and applies the gated norm to its outputs.

    The formulas are transposed, so that S and U are left operands, which never leave the registers.
    """
    dtype: tl.constexpr = y_ptr.dtype.element_ty
    DV: tl.constexpr = CONFIG.value_dim
    HEADS: tl.constexpr = CONFIG.value_heads
    release(PDL)
    head, t = tl.program_id(0), tl.arange(0, CHUNK)
    qs, ks, vs = head_channels(head, CONFIG)
    cells, inside = ks.each[None, :] * DV + vs.each[:, None], ks.mask[None, :] & vs.mask[:, None]
    wait(PDL)
    for index in range(tl.program_id(1), tl.load(items_ptr), tl.num_programs(1)):
        run = load_chunk(items_ptr, index)
        source, target = tl.load(states_ptr + 2 * run.sequence), tl.load(states_ptr + 2 * run.sequence + 1)
        state = tl.load(head_state(state_ptr, source, head, CONFIG) + cells, only_if(inside, source >= 0), 0.0)
        adapter_slot = tl.load(adapter_slots_ptr + run.first_row)
        norm_weight = load_norm_weight(norm_weight_ptr, table_ptr, adapter_slot, norm_module, MODULES, CONFIG)
        for done in tl.range(0, run.left, CHUNK, num_stages=STAGES):
            rows, valid = run.first_row + done + t, done + t < run.left
            mixed = mixed_ptr + rows * CONFIG.channels
            q, k, v = _load_head(mixed, valid, qs), _load_head(mixed, valid, ks), _load_head(mixed, valid, vs)
            z = _load_head(y_ptr + rows * CONFIG.y_stride + HEADS * DV, valid, vs)
            factors = factors_ptr + (rows[:, None] * HEADS + head) * (2 * CHUNK) + t[None, :]
            solved, scores = tl.load(factors, valid[:, None], 0.0), tl.load(factors + CHUNK, valid[:, None], 0.0)
            g = tl.load(sums_ptr + rows * HEADS + head, valid, 0.0)
            last = tl.load(sums_ptr + (run.first_row + tl.minimum(done + CHUNK, run.left) - 1) * HEADS + head)

            narrow, kept = state.to(dtype), tl.exp(g)[None, :]
            errors = tl.trans(v).to(tl.float32) - kept * tl.dot(narrow, tl.trans(k), input_precision="tf32x3")
            out = kept * tl.dot(narrow, tl.trans(q), input_precision="tf32x3")
            updates = tl.dot(errors.to(dtype), tl.trans(solved), input_precision="tf32x3")
            state = tl.dot(
                (updates * tl.exp(last - g)[None, :]).to(dtype), k, state * tl.exp(last), input_precision="tf32x3"
            )
            out = tl.trans(tl.dot(updates.to(dtype), tl.trans(scores), out, input_precision="tf32x3"))
            # The queries lack their factor of key_dim ** -0.5, which the norm would undo but for its epsilon.
            out *= tl.rsqrt(tl.sum(out * out, 1) / DV + eps * CONFIG.key_dim)[:, None]
            at = out_ptr + (rows[:, None] * HEADS + head) * DV + vs.each[None, :]
            tl.store(at, out * norm_weight[None, :] * silu(z.to(tl.float32)), valid[:, None] & vs.mask[None, :])
        tl.store(head_state(state_ptr, target, head, CONFIG) + cells, state, inside)


def prefill(batch: ForwardBatch, op: GatedDeltaNet, inputs: Tensors, out: Tensor, scratch: list[Tensor]) -> None:
    config, runs, (mixed, factors, sums) = DeltaConfig.of(op, inputs), batch.state_lists["runs"], scratch
    stages = _STAGES if batch.launcher.pdl and mixed.element_size() == 2 else 1  # older cards lack the shared memory
    convolve(batch, config, inputs, mixed)
    batch.launcher(
        _solve_chunks, (op.value_heads, chunk_lanes(batch)), mixed, gates_of(op, inputs), inputs["A_log"],
        inputs["dt_bias"], factors, sums, batch.state_lists["chunks"], CONFIG=config, **_SOLVE,
    )  # fmt: skip
    batch.launcher(
        _scan_chunks, (op.value_heads, min(len(runs), LANES)), inputs["y"], mixed, factors, sums,
        inputs["norm_weight"], inputs["recurrent_state"], out, runs, batch.states, batch.adapter_slots,
        batch.adapters.entries, op.norm_module, op.eps, CONFIG=config, MODULES=batch.adapters.modules,
        STAGES=stages, **_SCAN,
    )  # fmt: skip
