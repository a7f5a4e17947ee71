"""A W4A8 GEMM together with its epilogue."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeVar

from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Plugin, Specs, Tensors, TensorSpec
from tp_plugins.epilogue import Epilogue
from tp_plugins.qserve_gemm import VECTOR_TOKENS, QServeGemm

T = TypeVar("T")


class AdaptedQServeGemm(Plugin, frozen=True):
    """It takes the inputs of both, with the GEMM's `x` as `codes`.

    For a few tokens the GEMM ends sooner than a shrink that starts after it can. So the shrink of usual adapters
    becomes extra thread blocks of the GEMM's kernel, which load A while they wait.
    """

    gemm: QServeGemm
    epilogue: Epilogue

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        return self.epilogue.outputs(inputs)

    def workspace(self, batch: ForwardBatch, inputs: Specs) -> int:
        """The epilogue's, then the GEMM's output."""
        return self.epilogue.workspace(batch, inputs) + self.gemm.outputs(_operands(inputs))[0].nbytes

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        (y,) = self.gemm.reference(batch, _operands(inputs))
        return self.epilogue.reference(batch, {**inputs, "y": y})

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.lora.kernels import fused_shrink
        from tp_plugins.qserve_gemm.vector import qserve_gemv

        specs = {role: TensorSpec.of(tensor) for role, tensor in inputs.items()}
        (spec,), start = self.gemm.outputs(_operands(specs)), self.epilogue.workspace(batch, specs)
        y = spec.inside(workspace, start)
        if len(y) > VECTOR_TOKENS or batch.rank_block > 32:
            self.gemm.launch(batch, _operands(inputs), [y], workspace[:0])
            self.epilogue.launch(batch, {**inputs, "y": y}, outputs, workspace)
        else:
            shrink = fused_shrink(batch, inputs["x"], self.epilogue.module, len(self.epilogue.widths), workspace)
            qserve_gemv(batch, _operands(inputs), y, shrink)
            self.epilogue.expand(batch, shrink.shrunk, {**inputs, "y": y}, outputs)


def _operands(inputs: Mapping[str, T]) -> dict[str, T]:
    return {**inputs, "x": inputs["codes"]}
