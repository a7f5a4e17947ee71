"""A W4A16 GEMM together with its epilogue."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Plugin, Specs, Tensors, TensorSpec
from tp_plugins.epilogue import Epilogue
from tp_plugins.w4a16_gemm import W4A16Gemm


class AdaptedW4A16Gemm(Plugin, frozen=True):
    """It takes the inputs of both. As in `AdaptedQServeGemm`, the GEMV's kernel does the shrink of usual adapters."""

    gemm: W4A16Gemm
    epilogue: Epilogue

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        return self.epilogue.outputs(inputs)

    def workspace(self, batch: ForwardBatch, inputs: Specs) -> int:
        """The epilogue's, then the GEMM's, then the GEMM's output."""
        scratch = self.epilogue.workspace(batch, inputs) + self.gemm.workspace(batch, inputs)
        return scratch + self.gemm.outputs(inputs)[0].nbytes

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        (y,) = self.gemm.reference(batch, inputs)
        return self.epilogue.reference(batch, {**inputs, "y": y})

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.lora.kernels import fused_shrink
        from tp_plugins.w4a16_gemm.kernels import reorder
        from tp_plugins.w4a16_gemm.vector import gemv

        specs = {role: TensorSpec.of(tensor) for role, tensor in inputs.items()}
        scratch = workspace[self.epilogue.workspace(batch, specs) :]
        y = self.gemm.outputs(specs)[0].inside(scratch, self.gemm.workspace(batch, specs))
        if self.gemm.takes_vector_kernel(inputs["x"]) and batch.rank_block <= 32:
            shrink = fused_shrink(batch, inputs["x"], self.epilogue.module, len(self.epilogue.widths), workspace)
            gemv(batch, reorder(batch, inputs, scratch), inputs["qweight"], inputs["groups"], y, shrink)
            self.epilogue.expand(batch, shrink.shrunk, {**inputs, "y": y}, outputs)
        else:
            self.gemm.launch(batch, inputs, [y], scratch)
            self.epilogue.launch(batch, {**inputs, "y": y}, outputs, workspace)
