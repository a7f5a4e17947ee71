"""The scale and soft cap of a model's logits."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Plugin, Specs, Tensors, TensorSpec


class SoftCap(Plugin, frozen=True):
    """`x` [tokens, N] -> cap * tanh(scale * x / cap), or scale * x where `cap` is 0."""

    scale: float = 1.0
    cap: float = 0.0

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        return (inputs["x"],)

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        x = inputs["x"]
        scaled = x.to(torch.promote_types(x.dtype, torch.float32)) * self.scale
        return ((self.cap * torch.tanh(scaled / self.cap) if self.cap else scaled).to(x.dtype),)

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.soft_cap.kernels import soft_cap

        soft_cap(batch, self, inputs["x"], outputs[0])
