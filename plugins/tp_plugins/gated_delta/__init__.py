"""Gated DeltaNet: linear attention whose memory is one matrix for each head, whatever the context's length."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tp_plugins.batch import ForwardBatch, Span
from tp_plugins.cache import CacheTensor, StateSpec
from tp_plugins.contract import Plugin, Specs, Tensors, TensorSpec
from tp_plugins.norm import rms_norm
from tp_plugins.state_items import CHUNK

L2_EPS = 1e-6
MAX_HEAD_DIM, MAX_TAPS = 128, 8  # a thread block holds a head's state and its taps in registers
PENDING = 8  # decode steps from one write of a state to the next; it divides BLOCK_SIZE


class GatedDeltaNet(Plugin, frozen=True):
    """All of the layer between its input and output projections: `y` -> [tokens, value_heads value_dim].

    `y` is [tokens, sum(widths)], as q, k, v, z, b, a. Where b and a have a GEMM of their own, they are in `gates`.
    q, k and v go through the causal convolution `conv_weight` [channels, 1, taps] and SiLU, and q and k are scaled to
    unit length. Each token then updates its head's state S [key_dim, value_dim]:

        S = S exp(g),  where g = -exp(A_log) softplus(a + dt_bias)
        S = S + k u^T, where u = sigmoid(b) (v - S^T k)

    The output is S^T q / sqrt(key_dim), through an RMSNorm (`norm_weight`, module `norm_module`), times SiLU(z).

    The other inputs are those of `state_spec`. A sequence may move to another block only at a multiple of PENDING.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    norm_module: int = 0
    eps: float = 1e-6
    cache: int = 0

    @property
    def widths(self) -> tuple[int, ...]:
        keys, values = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        return keys, keys, values, values, self.value_heads, self.value_heads

    @property
    def channels(self) -> int:
        return sum(self.widths[:3])

    def state_spec(self, taps: int, dtype: str) -> StateSpec:
        """What a sequence keeps. A token's row in each table is its position modulo the table's length.

        `conv_state` has the convolution's last inputs. A new one replaces the oldest, which nothing reads, so the heads
        that share a key head need not wait for each other.

        Writing S would be half of a decode step's traffic, so such a step only notes its k and u in `pending`, and the
        sum of g since S was written in `pending_sums`. When these are full, the next step adds them to S. A prefill
        adds them too, and leaves zeros.
        """
        heads = self.value_heads
        conv_state = CacheTensor("conv_state", (taps, self.channels), dtype)
        recurrent_state = CacheTensor("recurrent_state", (heads, self.key_dim, self.value_dim), "float32")
        pending = CacheTensor("pending", (heads, PENDING, self.key_dim + self.value_dim), dtype)
        return StateSpec(
            (conv_state, recurrent_state, pending, CacheTensor("pending_sums", (heads, PENDING), "float32"))
        )

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        y = inputs["y"]
        return (TensorSpec((y.shape[0], self.value_heads * self.value_dim), y.dtype),)

    def workspace(self, batch: ForwardBatch, inputs: Specs) -> int:
        return sum(_aligned(spec.nbytes) for spec in self._scratch(inputs["y"]))

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        y = torch.cat([inputs[role] for role in ("y", "gates") if role in inputs], 1)
        x, z, b, a = y.float().split([self.channels, *self.widths[3:]], 1)
        g = -inputs["A_log"].exp() * functional.softplus(a + inputs["dt_bias"])
        out = x.new_zeros(len(y), self.value_heads, self.value_dim)
        for span in batch.for_cache(self.cache).spans():
            q, k, v = self._convolve(span, inputs, x[span.rows])
            out[span.rows] = self._delta_rule(span, inputs, q, k, v, g[span.rows], b[span.rows].sigmoid())
        normed = rms_norm(batch, out * self.key_dim**-0.5, inputs["norm_weight"], self.norm_module, self.eps)
        return ((normed.flatten(1) * functional.silu(z)).to(y.dtype),)

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.gated_delta.decode import decode
        from tp_plugins.gated_delta.prefill import prefill

        batch, specs = batch.for_cache(self.cache), self._scratch(TensorSpec.of(inputs["y"]))
        if len(batch.state_lists["runs"]):
            starts = itertools.accumulate((_aligned(spec.nbytes) for spec in specs), initial=0)
            prefill(batch, self, inputs, outputs[0], *map(TensorSpec.inside, specs, [workspace] * len(specs), starts))
        decode(batch, self, inputs, outputs[0])

    def _scratch(self, y: TensorSpec) -> tuple[TensorSpec, ...]:
        """What the prefill kernels pass on: q, k and v after the convolution, T and P, and the sums of g."""
        tokens = y.shape[0]
        return (
            TensorSpec((tokens, self.channels), y.dtype),
            TensorSpec((tokens, self.value_heads, 2, CHUNK), y.dtype),
            TensorSpec((self.value_heads, tokens), torch.float32),
        )

    def _convolve(self, span: Span, inputs: Tensors, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """One sequence's q, k and v, each [tokens, value_heads, 1, dim]."""
        weight, conv_state = inputs["conv_weight"][:, 0], inputs["conv_state"]
        taps = weight.shape[1]
        past = x.new_zeros(taps, self.channels) if span.source is None else conv_state[span.source]
        padded = torch.cat([past.roll(-span.start, 0), x])
        conv_state[span.target] = padded[-taps:].roll(span.start + len(x), 0)
        q, k, v = functional.silu((padded[1:].unfold(0, taps, 1) * weight).sum(2)).split(list(self.widths[:3]), 1)
        q, k = (part.unflatten(1, (-1, 1, self.key_dim)) for part in (q, k))
        q, k = (part * torch.rsqrt(part.square().sum(3, keepdim=True) + L2_EPS) for part in (q, k))
        q, k = (part.repeat_interleave(self.value_heads // self.key_heads, 1) for part in (q, k))
        return q, k, v.unflatten(1, (-1, 1, self.value_dim))

    def _delta_rule(
        self, span: Span, inputs: Tensors, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
    ) -> Tensor:
        """One sequence's S^T q, [tokens, value_heads, value_dim], a token at a time."""
        first = state = self._state_before(span, inputs)
        out = []
        for t in range(len(q)):
            state = state * g[t, :, None, None].exp()
            update = beta[t, :, None, None] * (v[t] - k[t] @ state)
            state = state + k[t].mT * update
            out.append(q[t] @ state)
        saved, pending, sums = (inputs[role][span.target] for role in ("recurrent_state", "pending", "pending_sums"))
        if len(q) > 1:
            saved[:], pending[:], sums[:] = state, 0, 0
        else:
            if not (row := span.start % PENDING):
                saved[:] = first
            pending[:, row] = torch.cat([k[0], update], 2)[:, 0]
            sums[:, row] = g[0] + (sums[:, row - 1] if row else 0)
        return torch.stack(out)[:, :, 0]

    def _state_before(self, span: Span, inputs: Tensors) -> Tensor:
        if span.source is None:
            return torch.zeros_like(inputs["recurrent_state"][0])
        count = (span.start - 1) % PENDING + 1
        k, u = inputs["pending"][span.source, :, :count].float().split([self.key_dim, self.value_dim], 2)
        sums = inputs["pending_sums"][span.source, :, :count, None]
        return inputs["recurrent_state"][span.source] * sums[:, -1:].exp() + k.mT @ (u * (sums[:, -1:] - sums).exp())


def _aligned(size: int) -> int:
    return -(-size // 16) * 16
