"""The sum of two activations."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Plugin, Specs, Tensors, TensorSpec


class Add(Plugin, frozen=True):
    """`a` and `b` [tokens, N] -> a + b."""

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        return (inputs["a"],)

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        return (inputs["a"] + inputs["b"],)

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        torch.add(inputs["a"], inputs["b"], out=outputs[0])
