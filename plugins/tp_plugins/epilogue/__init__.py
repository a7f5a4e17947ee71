"""Everything between a GEMM and the next one, in a single pass over the GEMM's output."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from tp_plugins.activation import ActAndMul, Gate
from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Plugin, Specs, Tensors, TensorSpec
from tp_plugins.dora import Dora
from tp_plugins.lora import Lora, shrunk_bytes
from tp_plugins.norm.deferred import DeferredRmsNorm
from tp_plugins.rope import Rope


class Epilogue(Plugin, frozen=True):
    """Lora, Dora, Bias and a tail, fused. It takes their inputs; `y` may be split-K's [tokens, splits, N].

    With `x_squares`, `x` came from a `DeferredRmsNorm`, and the division by its root mean square follows the LoRA.
    """

    module: int
    widths: tuple[int, ...]
    dora: bool = True
    tail: Rope | ActAndMul | Gate | DeferredRmsNorm | None = None

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        x = inputs["x"]
        y = TensorSpec((x.shape[0], sum(self.widths)), x.dtype)
        return self.tail.outputs({**inputs, "y": y}) if self.tail else (y,)

    def workspace(self, batch: ForwardBatch, inputs: Specs) -> int:
        return shrunk_bytes(batch, inputs["x"].shape, len(self.widths))

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        x, y = inputs["x"], inputs["y"]
        y = y.sum(1).to(x.dtype) if y.dim() == 3 else y
        (y,) = Lora(self.module, self.widths).reference(batch, {"x": x, "y": y})
        if "x_squares" in inputs:
            y = (y * inputs["x_squares"].sum(1, keepdim=True).rsqrt()).to(y.dtype)
        if self.dora:
            (y,) = Dora(self.module, self.widths).reference(batch, {"y": y})
        if "bias" in inputs:
            y = y + inputs["bias"]
        return self.tail.reference(batch, {**inputs, "y": y}) if self.tail else (y,)

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.lora.kernels import shrink

        overlap_gemm = inputs["y"].dim() == 3  # the promise of `BaseGemm.partials`
        shrunk = shrink(batch, inputs["x"], self.module, len(self.widths), workspace, overlap_gemm)
        self.expand(batch, shrunk, inputs, outputs)

    def expand(self, batch: ForwardBatch, shrunk: Tensor, inputs: Tensors, outputs: Sequence[Tensor]) -> None:
        """Launch what follows the LoRA shrink."""
        from tp_plugins.epilogue.args import EpilogueArgs
        from tp_plugins.epilogue.plain import store_plain

        args = EpilogueArgs(
            inputs["y"], self.widths, self.module, shrunk, self.dora, inputs.get("bias"), inputs.get("x_squares")
        )
        if self.tail:
            self.tail.launch_as_tail(batch, args, inputs, outputs)
        else:
            store_plain(batch, args, outputs[0])
