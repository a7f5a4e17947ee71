"""A change of floating-point type."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Plugin, Specs, Tensors, TensorSpec


class Cast(Plugin, frozen=True):
    """`x` -> the same values, rounded to `dtype`."""

    dtype: str

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        return (TensorSpec(inputs["x"].shape, getattr(torch, self.dtype)),)

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        return (inputs["x"].to(getattr(torch, self.dtype), copy=True),)

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        outputs[0].copy_(inputs["x"])
