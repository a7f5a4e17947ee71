"""Rotary position embedding, and the write of keys and values to the paged cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tp_plugins.batch import BLOCK_SIZE, ForwardBatch
from tp_plugins.contract import Plugin, Specs, Tensors, TensorSpec
from tp_plugins.norm import rms_norm

if TYPE_CHECKING:
    from tp_plugins.epilogue.args import EpilogueArgs


class Rope(Plugin, frozen=True):
    """`y` [tokens, (heads + 2 kv_heads) head_dim], as q, k, v -> the rotated queries.

    `angles` is float32 [positions, head_dim], cosines then sines. The rotated keys and the values go to `keys` and
    `values` [blocks, kv_heads, BLOCK_SIZE, head_dim], saturating at the cache type's range. With `q_norm` and `k_norm`
    [head_dim], each head is normalised first; they are modules `norm_module` and `norm_module + 1`.
    """

    heads: int
    kv_heads: int
    head_dim: int
    norm_module: int = 0
    eps: float = 0.0

    @property
    def widths(self) -> tuple[int, int, int]:
        return self.heads * self.head_dim, self.kv_heads * self.head_dim, self.kv_heads * self.head_dim

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        y = inputs["y"]
        return (TensorSpec((y.shape[0], self.widths[0]), y.dtype),)

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        q, k, v = (part.unflatten(1, (-1, self.head_dim)) for part in inputs["y"].split(list(self.widths), dim=1))
        if "q_norm" in inputs:
            q = rms_norm(batch, q, inputs["q_norm"], self.norm_module, self.eps)
            k = rms_norm(batch, k, inputs["k_norm"], self.norm_module + 1, self.eps)
        cos, sin = inputs["angles"][batch.positions].unsqueeze(1).chunk(2, dim=2)
        used = len(batch.sequences.tokens)
        rows = batch.slot_mapping[:used]
        for cache, new in ((inputs["keys"], _rotate(k, cos, sin)), (inputs["values"], v)):
            limit = torch.finfo(cache.dtype).max
            cache[rows // BLOCK_SIZE, :, rows % BLOCK_SIZE] = new[:used].clamp(-limit, limit).to(cache.dtype)
        return (_rotate(q, cos, sin).flatten(1),)

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.epilogue.args import EpilogueArgs

        self.launch_as_tail(batch, EpilogueArgs(inputs["y"], self.widths), inputs, outputs)

    def launch_as_tail(
        self, batch: ForwardBatch, args: EpilogueArgs, inputs: Tensors, outputs: Sequence[Tensor]
    ) -> None:
        from tp_plugins.rope.kernels import rotate_and_cache

        rotate_and_cache(batch, args, self, inputs, outputs[0])


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=2)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2).to(x.dtype)
