"""Slices of an activation's columns, and zeros with as many rows."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Plugin, Specs, Tensors, TensorSpec


class Columns(Plugin, frozen=True):
    """`x` [tokens, N] -> these runs (start, stop) of its columns, side by side."""

    runs: tuple[tuple[int, int], ...]

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        x = inputs["x"]
        return (TensorSpec((x.shape[0], sum(stop - start for start, stop in self.runs)), x.dtype),)

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        return (inputs["x"][:, [column for run in self.runs for column in range(*run)]],)

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        torch.cat([inputs["x"][:, start:stop] for start, stop in self.runs], dim=1, out=outputs[0])


class Zeros(Plugin, frozen=True):
    """`x` [tokens, K] -> zeros [tokens, width] of the same type."""

    width: int

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        return (TensorSpec((inputs["x"].shape[0], self.width), inputs["x"].dtype),)

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        return (inputs["x"].new_zeros(len(inputs["x"]), self.width),)

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        outputs[0].zero_()
