"""The gated delta rule in chunks, which turns it into matrix products (Yang et al., arXiv:2412.06464).

Within a chunk, let g be the running sum of the log decays, D[i, j] = exp(g[i] - g[j]) for j <= i, and S the state
before the chunk. Then

    T = (I + strictly_lower(beta K K^T * D))^-1 beta     P = Q K^T * D
    U = T (V - exp(g) K S)                               what each token writes to the state
    O = exp(g) Q S + P U                                 S' = exp(g[-1]) S + K^T (exp(g[-1] - g) U)

`_solve_chunks` computes T and P, which do not depend on S, for all chunks at once. `_scan_chunks` carries S through
a sequence, and `_finish_chunks` applies the gated norm.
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
    PENDING,
    Channels,
    DeltaConfig,
    add_pending,
    cells,
    chunk_lanes,
    gated_norm,
    gates_of,
    head_channels,
    head_state,
    load_blocks,
    load_item,
    load_norm_weight,
    log_decay,
    states_of,
)
from tp_plugins.primitives import only_if, release, wait

_LEVELS = tl.constexpr(CHUNK.value.bit_length() - 1)
_SOLVE = {"num_warps": 4, "num_stages": 1, "maxnreg": 168}
_SCAN = {"num_warps": 4}
_NORM = {"num_warps": 8, "num_stages": 1}
_STAGES = 2
_COLUMNS = 64


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    """In the right operand's type. For float32, three passes of the tensor cores give nearly all of its precision."""
    return tl.dot(left.to(right.dtype), right, acc, input_precision="tf32x3")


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
        inverse = _dot(_dot(blocks, corners), blocks, inverse)
    return inverse


@triton.jit(do_not_specialize=["tokens"])
def _solve_chunks(
    mixed_ptr: tl.tensor, gates_ptr: tl.tensor, a_log_ptr: tl.tensor, dt_bias_ptr: tl.tensor, factors_ptr: tl.tensor,
    g_ptr: tl.tensor, items_ptr: tl.tensor, tokens: tl.int32, CONFIG: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """-> the rows of T and P in factors [tokens, value_heads, 2, CHUNK], and g [value_heads, tokens]."""
    release(PDL)
    head, t = tl.program_id(0), tl.arange(0, CHUNK)
    qs, ks, _ = head_channels(head, CONFIG)
    wait(PDL)
    for index in range(tl.program_id(1), tl.load(items_ptr), tl.num_programs(1)):
        chunk = load_item(items_ptr, 1 + index)
        rows, valid = chunk.first_row + t, t < chunk.left
        mixed, gates = mixed_ptr + rows * CONFIG.channels, gates_ptr + rows * CONFIG.gates_stride + head
        q, k = _load_head(mixed, valid, qs), _load_head(mixed, valid, ks)
        b, a = tl.load(gates, valid, 0.0), tl.load(gates + CONFIG.value_heads, valid, 0.0)
        beta = tl.sigmoid(b.to(tl.float32))
        g = tl.cumsum(log_decay(a, tl.load(a_log_ptr + head), tl.load(dt_bias_ptr + head)))
        tl.store(g_ptr + head * tokens + rows, g, valid)
        decays = tl.exp(tl.where(t[:, None] >= t[None, :], g[:, None] - g[None, :], float("-inf")))
        out = factors_ptr + (rows[:, None] * CONFIG.value_heads + head) * (2 * CHUNK) + t[None, :]
        tl.store(out + CHUNK, _dot(q, tl.trans(k)) * decays, valid[:, None])
        overlaps = _dot(k, tl.trans(k)) * decays * beta[:, None]
        inverse = _invert(tl.where(t[:, None] > t[None, :], overlaps, 0.0), k.dtype)
        tl.store(out, inverse * beta[None, :], valid[:, None])


@triton.jit(do_not_specialize=["tokens"])
def _scan_chunks(
    mixed_ptr: tl.tensor, factors_ptr: tl.tensor, g_ptr: tl.tensor, state_ptr: tl.tensor, pending_ptr: tl.tensor,
    sums_ptr: tl.tensor, out_ptr: tl.tensor, items_ptr: tl.tensor, states_ptr: tl.tensor, positions_ptr: tl.tensor,
    tokens: tl.int32, CONFIG: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """-> O in out [tokens, value_heads, value_dim]. A thread block takes COLUMNS of one head's S, for one sequence.

    The formulas are transposed, so that S and U are left operands, which never leave the registers.
    """
    HEADS: tl.constexpr = CONFIG.value_heads
    release(PDL)
    head, t, j = tl.program_id(1), tl.arange(0, CHUNK), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    qs, ks, vs = head_channels(head, CONFIG)
    vs = Channels(vs.column, j, j < CONFIG.value_dim)
    wait(PDL)
    for index in range(tl.program_id(2), tl.load(items_ptr), tl.num_programs(2)):
        run = load_item(items_ptr, 1 + index)
        source, target = load_blocks(states_ptr, run)
        old = head_state(state_ptr, pending_ptr, sums_ptr, source, head, CONFIG)
        at, inside = cells(old.state, ks, vs, CONFIG)
        count = tl.where(source >= 0, (tl.load(positions_ptr + run.first_row) + PENDING - 1) % PENDING + 1, 0)
        state = tl.trans(add_pending(tl.load(at, only_if(inside, source >= 0), 0.0), old, count, ks, vs, CONFIG))
        first_g = g_ptr + head * tokens + run.first_row
        for done in tl.range(0, run.left, CHUNK, num_stages=STAGES):
            rows, valid = run.first_row + done + t, done + t < run.left
            mixed = mixed_ptr + rows * CONFIG.channels
            q, k, v = _load_head(mixed, valid, qs), _load_head(mixed, valid, ks), _load_head(mixed, valid, vs)
            factors = factors_ptr + (rows[:, None] * HEADS + head) * (2 * CHUNK) + t[None, :]
            solved, scores = tl.load(factors, valid[:, None], 0.0), tl.load(factors + CHUNK, valid[:, None], 0.0)
            g = tl.load(first_g + done + t, valid, 0.0)[None, :]
            last = tl.load(first_g + tl.minimum(done + CHUNK, run.left) - 1)

            recalled, out = _dot(state, tl.trans(k)) * tl.exp(g), _dot(state, tl.trans(q)) * tl.exp(g)
            updates = _dot(-recalled, tl.trans(solved), _dot(tl.trans(v), tl.trans(solved)))
            state = _dot(updates * tl.exp(last - g), k, state * tl.exp(last))
            out = _dot(updates, tl.trans(scores), out)
            out_at = out_ptr + (rows[None, :] * HEADS + head) * CONFIG.value_dim + j[:, None]
            tl.store(out_at, out, valid[None, :] & vs.mask[:, None])
        new = head_state(state_ptr, pending_ptr, sums_ptr, target, head, CONFIG)
        tl.store(cells(new.state, ks, vs, CONFIG)[0], tl.trans(state), inside)


@triton.jit(do_not_specialize=["norm_module"])
def _finish_chunks(
    y_ptr: tl.tensor, norm_weight_ptr: tl.tensor, state_ptr: tl.tensor, pending_ptr: tl.tensor, sums_ptr: tl.tensor,
    out_ptr: tl.tensor, items_ptr: tl.tensor, states_ptr: tl.tensor, adapter_slots_ptr: tl.tensor, table_ptr: tl.tensor,
    norm_module: tl.int32, eps: tl.float32, CONFIG: tl.constexpr, MODULES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The gated norm of out, in place. A sequence's first chunk also clears its pending tokens."""
    DV: tl.constexpr = CONFIG.value_dim
    release(PDL)
    head, t, r = tl.program_id(0), tl.arange(0, CHUNK), tl.arange(0, PENDING)
    _, ks, vs = head_channels(head, CONFIG)
    wait(PDL)
    for index in range(tl.program_id(1), tl.load(items_ptr), tl.num_programs(1)):
        chunk = load_item(items_ptr, 1 + index)
        rows, valid = chunk.first_row + t, t < chunk.left
        at = out_ptr + (rows[:, None] * CONFIG.value_heads + head) * DV + vs.each[None, :]
        x = tl.load(at, valid[:, None] & vs.mask[None, :], 0.0).to(tl.float32)
        z = _load_head(y_ptr + rows * CONFIG.y_stride + CONFIG.value_heads * DV, valid, vs)
        adapter_slot = tl.load(adapter_slots_ptr + chunk.first_row)
        weight = load_norm_weight(norm_weight_ptr, table_ptr, adapter_slot, norm_module, vs, MODULES)
        tl.store(at, gated_norm(x, weight[None, :], z, eps, CONFIG), valid[:, None] & vs.mask[None, :])
        if chunk.done == 0:
            new = head_state(state_ptr, pending_ptr, sums_ptr, load_blocks(states_ptr, chunk)[1], head, CONFIG)
            pending = new.pending + r[:, None] * (CONFIG.key_dim + DV)
            tl.store(pending + ks.each[None, :], 0.0, ks.mask[None, :])
            tl.store(pending + CONFIG.key_dim + vs.each[None, :], 0.0, vs.mask[None, :])
            tl.store(new.sums + r, 0.0)


def prefill(
    batch: ForwardBatch, op: GatedDeltaNet, inputs: Tensors, out: Tensor, mixed: Tensor, factors: Tensor, g: Tensor
) -> None:
    config, runs, chunks = DeltaConfig.of(op, inputs), batch.state_lists["runs"], batch.state_lists["chunks"]
    by_chunk, columns = (op.value_heads, chunk_lanes(batch)), min(_COLUMNS, config.padded_value_dim)
    stages = _STAGES if batch.launcher.roomy and mixed.element_size() == 2 else 1
    convolve(batch, config, inputs, mixed)
    batch.launcher(
        _solve_chunks, by_chunk, mixed, gates_of(op, inputs), inputs["A_log"], inputs["dt_bias"], factors, g, chunks,
        len(mixed), CONFIG=config, **_SOLVE,
    )  # fmt: skip
    batch.launcher(
        _scan_chunks, (triton.cdiv(op.value_dim, columns), op.value_heads, min(len(runs), LANES)), mixed, factors, g,
        *states_of(inputs), out, runs, batch.states, batch.positions, len(mixed),
        CONFIG=config, COLUMNS=columns, STAGES=stages, **_SCAN,
    )  # fmt: skip
    batch.launcher(
        _finish_chunks, by_chunk, inputs["y"], inputs["norm_weight"], *states_of(inputs), out, chunks, batch.states,
        batch.adapter_slots, batch.adapters.entries, op.norm_module, op.eps,
        CONFIG=config, MODULES=batch.adapters.modules, **_NORM,
    )  # fmt: skip
