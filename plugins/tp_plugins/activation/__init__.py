"""The activation of a gated MLP."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor
from torch.nn import functional

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Plugin, Specs, Tensors, TensorSpec

if TYPE_CHECKING:
    from tp_plugins.epilogue.args import EpilogueArgs


class SiluMul(Plugin, frozen=True):
    """`y` [tokens, 2 N], gate then up -> silu(gate) * up."""

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        y = inputs["y"]
        return (TensorSpec((y.shape[0], y.shape[1] // 2), y.dtype),)

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        gate, up = inputs["y"].chunk(2, dim=1)
        return (functional.silu(gate) * up,)

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.epilogue.args import EpilogueArgs

        self.launch_as_tail(batch, EpilogueArgs(inputs["y"], (outputs[0].shape[1],) * 2), inputs, outputs)

    def launch_as_tail(
        self, batch: ForwardBatch, args: EpilogueArgs, inputs: Tensors, outputs: Sequence[Tensor]
    ) -> None:
        from tp_plugins.activation.kernels import silu_mul

        silu_mul(batch, args, outputs[0])
