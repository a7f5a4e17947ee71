"""An RMSNorm with no kernel of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Plugin, Specs, Tensors, TensorSpec

if TYPE_CHECKING:
    from tp_plugins.epilogue.args import EpilogueArgs

PART = 128  # columns in one term of a mean square


class DeferredRmsNorm(Plugin, frozen=True):
    """`RmsNorm` without its division, as the tail of an epilogue, where no thread block sees a whole row.

    With h = `residual` + scale * `y`, it gives h * (offset + `weight`), h, and float32 [tokens, parts] whose rows sum
    to mean(h^2) + eps. A linear layer commutes with the division, so the next epilogue does it.
    """

    module: int
    eps: float
    offset: float = 0.0
    scale: float = 1.0

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        y = inputs["y"]
        return y, y, TensorSpec((y.shape[0], -(-y.shape[1] // PART)), torch.float32)

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        y = inputs["y"]
        h = inputs["residual"].float() + self.scale * y.float()
        weighted = h * (self.offset + inputs["weight"].float())
        for span in batch.sequences.spans():
            if (saved := batch.adapters.get(span.adapter_slot, self.module).weight) is not None:
                weighted[span.rows] = h[span.rows] * (self.offset + saved.float())
        squares = functional.pad(h.square(), (0, -h.shape[1] % PART)).unflatten(1, (-1, PART)).sum(2)
        return weighted.to(y.dtype), h.to(y.dtype), squares / h.shape[1] + self.eps / squares.shape[1]

    def launch_as_tail(
        self, batch: ForwardBatch, args: EpilogueArgs, inputs: Tensors, outputs: Sequence[Tensor]
    ) -> None:
        from tp_plugins.norm.deferred_kernels import add_and_weigh

        add_and_weigh(batch, args, self, inputs, outputs)
