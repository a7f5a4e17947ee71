"""DoRA's scale for each output channel."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Plugin, Specs, Tensors, TensorSpec
from tp_plugins.lora import sections


class Dora(Plugin, frozen=True):
    """`y` [tokens, sum(widths)] -> gain * y + shift, each where the token's adapter has one.

    The gain is magnitude / norm(W + scale B A), worked out when the adapter loads. The shift carries saved biases.
    """

    module: int
    widths: tuple[int, ...]

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        return (inputs["y"],)

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        y = inputs["y"].clone()
        for span in batch.sequences.spans():
            for module, columns in sections(self.module, self.widths):
                weights = batch.adapters.get(span.adapter_slot, module)
                if weights.gain is not None:
                    y[span.rows, columns] *= weights.gain
                if weights.shift is not None:
                    y[span.rows, columns] += weights.shift
        return (y,)

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.epilogue.args import EpilogueArgs
        from tp_plugins.epilogue.plain import store_plain

        store_plain(batch, EpilogueArgs(inputs["y"], self.widths, self.module, dora=True), outputs[0])
