"""Attention that gives a token the same bits in prefill and in decode."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from tp_plugins.attention import PagedAttention
from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Specs, Tensors
from tp_plugins.invariant.metadata import MAX_PARTIALS


class InvariantAttention(PagedAttention, frozen=True):
    """`PagedAttention` for the batches of an `InvariantMetadataBuilder`.

    A context is cut at fixed positions into segments. Each has a softmax of its own, and these are merged in order. So
    the result is the same whether one thread block takes all the segments or several share them.
    """

    def workspace(self, batch: ForwardBatch, inputs: Specs) -> int:
        """For each partial result: its float32 values, and each head's largest score and sum of weights."""
        width = inputs["q"].shape[1]
        return 4 * MAX_PARTIALS * (width + 2 * width // inputs["keys"].shape[3])

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.attention.kernels import AttentionConfig
        from tp_plugins.invariant.attention_kernels import segmented_attention

        batch = batch.for_cache(self.cache)
        segmented_attention(batch, inputs, outputs[0], workspace, AttentionConfig.of(self, batch, inputs))
