"""The lookup in one rank's part of the vocabulary."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tp_plugins.batch import Batch
from tp_plugins.contract import Plugin, Specs, Tensors, TensorSpec


class Embedding(Plugin, frozen=True):
    """`weight` [V, N], the rows of ids `first_id` onward -> [tokens, N], with zeros for the ids of other ranks.

    The batch gives the ids. `rows` [tokens] is only read for its length.
    """

    module: int
    first_id: int

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        weight = inputs["weight"]
        return (TensorSpec((inputs["rows"].shape[0], weight.shape[1]), weight.dtype),)

    def reference(self, batch: Batch, inputs: Tensors) -> tuple[Tensor, ...]:
        weight, ids = inputs["weight"], batch.tokens
        local = torch.where(ids < 0, batch.previous[(-1 - ids).clamp(min=0)], ids) - self.first_id
        owned = (local >= 0) & (local < len(weight))
        return (torch.where(owned[:, None], weight[local * owned], 0),)

    def launch(self, batch: Batch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.embedding.kernels import look_up

        look_up(batch, inputs["weight"], outputs[0], self.first_id)
