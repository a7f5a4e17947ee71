"""Rotary position embedding, and the write of keys and values to the paged cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tp_plugins.batch import BLOCK_SIZE, ForwardBatch
from tp_plugins.contract import Plugin, Specs, Tensors, TensorSpec
from tp_plugins.norm import normalize, rms_norm

if TYPE_CHECKING:
    from tp_plugins.epilogue.args import EpilogueArgs


class Rope(Plugin, frozen=True):
    """`y` [tokens, sum(widths)], as q, k, v -> the queries [tokens, heads head_dim], normalised and rotated.

    The keys, treated likewise, and the values go to `keys` and `values` [blocks, kv_heads, BLOCK_SIZE, head_dim],
    saturating at the cache type's range. With no `kv_heads`, `y` is q alone. The optional inputs are:

    - `angles`, float32 [positions, R], cosines then sines. The first R columns of each head are rotated.
    - `q_norm` and `k_norm` [head_dim], which are modules `norm_module` and `norm_module + 1`.
    - `mean_squares` [tokens, 2], of q and k, for norms that span all heads. Their weights are then as wide as q and k.
    """

    heads: int
    kv_heads: int
    head_dim: int
    norm_module: int = 0
    eps: float = 0.0
    norm_offset: float = 0.0  # added to the norms' weights
    v_norm: bool = False  # with `q_norm`: each head of v is normalised too, with no weight
    k_is_v: bool = False  # `y` has no v; the values are k before its norm
    gated: bool = False  # each head of q is followed by its gate, and the gates are a second result
    position_scale: tuple[float, int] | None = None  # (beta, period): q grows by beta * log(1 + position // period)
    cache: int = 0

    @property
    def widths(self) -> tuple[int, ...]:
        kv_sections = 0 if not self.kv_heads else 1 if self.k_is_v else 2
        return (1 + self.gated) * self.heads * self.head_dim, *(self.kv_heads * self.head_dim,) * kv_sections

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        y = inputs["y"]
        return (TensorSpec((y.shape[0], self.heads * self.head_dim), y.dtype),) * (1 + self.gated)

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        q, *kv = (part.unflatten(1, (-1, self.head_dim)) for part in inputs["y"].split(list(self.widths), dim=1))
        if kv:
            k = _rotate(batch, self._norm(batch, kv[0], inputs, 1), inputs.get("angles"))
            v = normalize(kv[-1], self.eps).to(k.dtype) if self.v_norm and "q_norm" in inputs else kv[-1]
            used = len(batch.sequences.tokens)
            rows = batch.for_cache(self.cache).slot_mapping[:used]
            for cache, new in ((inputs["keys"], k), (inputs["values"], v)):
                limit = torch.finfo(cache.dtype).max
                cache[rows // BLOCK_SIZE, :, rows % BLOCK_SIZE] = new[:used].clamp(-limit, limit).to(cache.dtype)
        q, *gates = (q[:, 0::2], q[:, 1::2]) if self.gated else (q,)
        q = _rotate(batch, self._norm(batch, q, inputs, 0), inputs.get("angles"))
        if self.position_scale:
            beta, period = self.position_scale
            q = (q * (1 + beta * (batch.positions // period).log1p())[:, None, None]).to(q.dtype)
        return tuple(part.flatten(1).contiguous() for part in (q, *gates))

    def _norm(self, batch: ForwardBatch, x: Tensor, inputs: Tensors, section: int) -> Tensor:
        if (weight := inputs.get(("q_norm", "k_norm")[section])) is None:
            return x
        mean_square = inputs["mean_squares"][:, section, None, None] if "mean_squares" in inputs else None
        runs = x.reshape(len(x), -1, len(weight))
        normed = rms_norm(batch, runs, weight, self.norm_module + section, self.eps, self.norm_offset, mean_square)
        return normed.view_as(x)

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.epilogue.args import EpilogueArgs

        self.launch_as_tail(batch, EpilogueArgs(inputs["y"], self.widths), inputs, outputs)

    def launch_as_tail(
        self, batch: ForwardBatch, args: EpilogueArgs, inputs: Tensors, outputs: Sequence[Tensor]
    ) -> None:
        from tp_plugins.rope.kernels import rotate_and_cache

        rotate_and_cache(batch.for_cache(self.cache), args, self, inputs, outputs)


def _rotate(batch: ForwardBatch, x: Tensor, angles: Tensor | None) -> Tensor:
    if angles is None:
        return x
    cos, sin = angles[batch.positions].unsqueeze(1).chunk(2, dim=2)
    low, high = x[..., : angles.shape[1]].chunk(2, dim=2)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, x[..., angles.shape[1] :]], dim=2).to(x.dtype)
