"""Causal grouped-query attention over a paged KV cache."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tp_plugins.batch import BLOCK_SIZE, ForwardBatch
from tp_plugins.contract import Plugin, Specs, Tensors, TensorSpec
from tp_plugins.decode_items import MAX_MEMBERS


class PagedAttention(Plugin, frozen=True):
    """`q` [tokens, heads head_dim], `keys` and `values` [blocks, kv_heads, BLOCK_SIZE, head_dim] -> the shape of `q`.

    The cache already holds this batch's own keys and values. A token sees at most `window` tokens, itself included;
    0 means no limit. The caches may have any stride between blocks. Scores are multiplied by `scale`, where 0
    means head_dim ** -0.5. With `sinks` [heads], a head's softmax has one more score, whose value is zero.
    """

    window: int = 0
    scale: float = 0.0
    cache: int = 0

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        return (inputs["q"],)

    def workspace(self, batch: ForwardBatch, inputs: Specs) -> int:
        """For each partial result of decoding: its float32 values, and one log-sum for each head."""
        width = inputs["q"].shape[1]
        return 4 * MAX_MEMBERS * len(batch.for_cache(self.cache).decodes) * (width + width // inputs["keys"].shape[3])

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        q = inputs["q"].unflatten(1, (-1, inputs["keys"].shape[3]))
        result = torch.zeros_like(q)
        for span in batch.for_cache(self.cache).spans():
            start = span.start - span.first_block * BLOCK_SIZE
            end = start + span.rows.stop - span.rows.start
            keys, values = (
                inputs[role][span.block_table].transpose(0, 1).flatten(1, 2)[None, :, :end].to(q.dtype)
                for role in ("keys", "values")
            )
            distance = torch.arange(start, end, device=q.device)[:, None] - torch.arange(end, device=q.device)
            visible = (distance >= 0) & (distance < (self.window or end))
            if "sinks" in inputs:  # a key of zeros, whose whole score comes from the mask
                keys, values = functional.pad(keys, (0, 0, 0, 1)), functional.pad(values, (0, 0, 0, 1))
                mask = functional.pad(torch.where(visible, 0.0, -torch.inf), (0, 1)).repeat(q.shape[1], 1, 1)
                mask[..., -1] = inputs["sinks"][:, None]
                visible = mask[None].to(q.dtype)
            result[span.rows] = functional.scaled_dot_product_attention(
                q[None, span.rows].transpose(1, 2), keys, values, visible, scale=self.scale or None, enable_gqa=True
            )[0].transpose(0, 1)
        return (result.flatten(1),)

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.attention.decode import decode
        from tp_plugins.attention.kernels import AttentionConfig
        from tp_plugins.attention.prefill import prefill

        batch = batch.for_cache(self.cache)
        config = AttentionConfig.of(self, batch, inputs)
        decode(batch, inputs, outputs[0], workspace, config)
        prefill(batch, inputs, outputs[0], config)
