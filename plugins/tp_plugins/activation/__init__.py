"""Gating: an activation of some columns, times others."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor
from torch.nn import functional

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Plugin, Specs, Tensors, TensorSpec

if TYPE_CHECKING:
    from tp_plugins.epilogue.args import EpilogueArgs

Activation = Literal["silu", "gelu_tanh", "sigmoid"]
_FUNCTIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


class ActAndMul(Plugin, frozen=True):
    """`y` [tokens, 2 N], gate then up -> activation(gate) * up."""

    activation: Activation = "silu"

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        y = inputs["y"]
        return (TensorSpec((y.shape[0], y.shape[1] // 2), y.dtype),)

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        gate, up = inputs["y"].chunk(2, dim=1)
        return (_FUNCTIONS[self.activation](gate) * up,)

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.epilogue.args import EpilogueArgs

        self.launch_as_tail(batch, EpilogueArgs(inputs["y"], (outputs[0].shape[1],) * 2), inputs, outputs)

    def launch_as_tail(
        self, batch: ForwardBatch, args: EpilogueArgs, inputs: Tensors, outputs: Sequence[Tensor]
    ) -> None:
        from tp_plugins.activation.kernels import act_and_mul

        act_and_mul(batch, args, self.activation, outputs[0])


class Gate(Plugin, frozen=True):
    """`y` [tokens, N] and `up` [tokens, M] -> activation(y) * the N columns of `up` from `column` on."""

    activation: Activation
    column: int = 0

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        return (inputs["y"],)

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        y = inputs["y"]
        return (_FUNCTIONS[self.activation](y) * inputs["up"].narrow(1, self.column, y.shape[1]),)

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.activation.kernels import gate

        gate(batch, self, inputs["y"], inputs["up"], outputs[0])

    def launch_as_tail(
        self, batch: ForwardBatch, args: EpilogueArgs, inputs: Tensors, outputs: Sequence[Tensor]
    ) -> None:
        from tp_plugins.activation.kernels import gate_as_tail

        gate_as_tail(batch, args, self, inputs["up"], outputs[0])
