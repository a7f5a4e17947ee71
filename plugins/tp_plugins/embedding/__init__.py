"""The lookup in one rank's part of the vocabulary."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Plugin, Specs, Tensors, TensorSpec


class Embedding(Plugin, frozen=True):
    """`weight` [V, N], the rows of ids `first_id` onward -> [tokens, N], with zeros for the ids of other ranks.

    The batch gives the ids. `rows` [tokens] is only read for its length. An adapter may replace the weight or some
    of its rows, add scale * B A[:, id] and apply a gain. The ids that it adds to the vocabulary are the `last` rank's.
    `scale` multiplies the whole result.
    """

    module: int
    first_id: int
    last: bool = False
    scale: float = 1.0

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        weight = inputs["weight"]
        return (TensorSpec((inputs["rows"].shape[0], weight.shape[1]), weight.dtype),)

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        weight, ids = inputs["weight"], batch.tokens
        local = torch.where(ids < 0, batch.prev_sampled_token_ids[(-1 - ids).clamp(min=0)], ids) - self.first_id
        owned = (local >= 0) & ((local < len(weight)) | self.last)
        local, result = local * owned, weight.new_zeros(len(ids), weight.shape[1])
        for span in batch.sequences.spans():
            adapter, index = batch.adapters.get(span.adapter_slot, self.module), local[span.rows]
            whole = weight if adapter.weight is None else adapter.weight
            rows = whole[index.clamp(max=len(whole) - 1)]  # an id past the end is one of `token_rows`
            if adapter.token_map is not None and adapter.token_rows is not None:
                found = adapter.token_map[index].long()
                rows = torch.where(found[:, None] > 0, adapter.token_rows[found - 1], rows)
            if adapter.a is not None and adapter.b is not None:
                rows = rows + (adapter.a[:, index].T * adapter.scale) @ adapter.b.T
            result[span.rows] = rows if adapter.gain is None else rows * adapter.gain
        return (torch.where(owned[:, None], result * self.scale, 0),)

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.embedding.kernels import embedding

        embedding(batch, self, inputs["weight"], outputs[0])
