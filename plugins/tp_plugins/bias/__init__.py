"""A linear layer's bias."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Plugin, Specs, Tensors, TensorSpec


class Bias(Plugin, frozen=True):
    """`y` [tokens, N] and `bias` [N] -> y + bias."""

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        return (inputs["y"],)

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        return (inputs["y"] + inputs["bias"],)

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.epilogue.args import EpilogueArgs
        from tp_plugins.epilogue.plain import store_plain

        y = inputs["y"]
        store_plain(batch, EpilogueArgs(y, (y.shape[1],), bias=inputs["bias"]), outputs[0])
