"""Gated DeltaNet: linear attention whose memory is one matrix for each head, whatever the context's length."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Plugin, Specs, Tensors, TensorSpec
from tp_plugins.norm import rms_norm
from tp_plugins.state_items import CHUNK

L2_EPS = 1e-6
MAX_HEAD_DIM, MAX_TAPS = 128, 8  # a thread block holds a head's state and its taps in registers


class GatedDeltaNet(Plugin, frozen=True):
    """All of the layer between its input and output projections: `y` -> [tokens, value_heads value_dim].

    `y` is [tokens, sum(widths)], as q, k, v, z, b, a. Where b and a have a GEMM of their own, they are in `gates`.
    q, k and v go through the causal convolution `conv_weight` [channels, 1, taps] and SiLU, and q and k are scaled to
    unit length. Each token then updates its head's state S [key_dim, value_dim]:

        S = S exp(-exp(A_log) softplus(a + dt_bias))
        S = S + sigmoid(b) k (v - S^T k)^T

    The output is S^T q / sqrt(key_dim), through an RMSNorm (`norm_weight`, module `norm_module`), times SiLU(z).

    S lives in `recurrent_state`, float32 [blocks, value_heads, key_dim, value_dim]. `conv_state` [blocks, taps,
    channels] holds the convolution's last inputs, each in the row of its position modulo `taps`. A new token so
    replaces one that nothing reads, and the heads that share a key head need not wait for each other. Both may have any
    stride between blocks.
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

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        y = inputs["y"]
        return (TensorSpec((y.shape[0], self.value_heads * self.value_dim), y.dtype),)

    def workspace(self, batch: ForwardBatch, inputs: Specs) -> int:
        return sum(_aligned(spec.nbytes) for spec in self._scratch(inputs["y"]))

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        y = torch.cat([inputs[role] for role in ("y", "gates") if role in inputs], 1)
        wide, channels = torch.promote_types(y.dtype, torch.float32), sum(self.widths[:3])
        x, z, b, a = y.to(wide).split([channels, *self.widths[3:]], 1)
        decay = torch.exp(-inputs["A_log"].exp() * functional.softplus(a + inputs["dt_bias"]))
        weight, conv_state, recurrent_state = (
            inputs["conv_weight"][:, 0],
            inputs["conv_state"],
            inputs["recurrent_state"],
        )
        taps, out = weight.shape[1], x.new_zeros(len(y), self.value_heads, self.value_dim)
        for span in batch.for_cache(self.cache).spans():
            past, state = (
                x.new_zeros(cache.shape[1:]) if span.source is None else cache[span.source].to(wide)
                for cache in (conv_state, recurrent_state)
            )
            rows, padded = span.rows, torch.cat([past.roll(-span.start, 0), x[span.rows]])
            mixed = functional.silu((padded[1:].unfold(0, taps, 1) * weight).sum(2))
            out[rows], recurrent_state[span.target] = self._delta_rule(state, mixed, decay[rows], b[rows].sigmoid())
            conv_state[span.target] = padded[-taps:].roll(span.start + len(mixed), 0)
        normed = rms_norm(batch, out, inputs["norm_weight"], self.norm_module, self.eps)
        return ((normed.flatten(1) * functional.silu(z)).to(y.dtype),)

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.gated_delta.decode import decode
        from tp_plugins.gated_delta.prefill import prefill

        batch = batch.for_cache(self.cache)
        specs = self._scratch(TensorSpec.of(inputs["y"]))
        starts = itertools.accumulate((_aligned(spec.nbytes) for spec in specs), initial=0)
        scratch = [spec.inside(workspace, start) for spec, start in zip(specs, starts, strict=False)]
        prefill(batch, self, inputs, outputs[0], scratch)
        decode(batch, self, inputs, outputs[0])

    def _scratch(self, y: TensorSpec) -> tuple[TensorSpec, ...]:
        """What the prefill kernels pass on: q, k and v after the convolution, T and P, and the sums of log decays."""
        tokens = y.shape[0]
        return (
            TensorSpec((tokens, sum(self.widths[:3])), y.dtype),
            TensorSpec((tokens, self.value_heads, 2, CHUNK), y.dtype),
            TensorSpec((tokens, self.value_heads), torch.float32),
        )

    def _delta_rule(self, state: Tensor, mixed: Tensor, decay: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        """One sequence's outputs [tokens, value_heads, value_dim] and its last state, a token at a time."""
        q, k, v = mixed.split(list(self.widths[:3]), 1)
        q, k = (x.unflatten(1, (-1, 1, self.key_dim)) for x in (q, k))
        q, k = (x * torch.rsqrt(x.square().sum(3, keepdim=True) + L2_EPS) for x in (q, k))
        q, k = (x.repeat_interleave(self.value_heads // self.key_heads, 1) for x in (q, k))
        v, out = v.unflatten(1, (-1, 1, self.value_dim)), []
        for query, key, value, kept, rate in zip(q, k, v, decay[..., None, None], beta[..., None, None], strict=True):
            state = state * kept
            state = state + key.mT * (rate * (value - key @ state))
            out.append(query @ state)
        return torch.stack(out)[:, :, 0] * self.key_dim**-0.5, state


def _aligned(size: int) -> int:
    return -(-size // 16) * 16
