"""The GEMM of gate and up, together with its adapters and the activation."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from tp_plugins.activation import ActAndMul
from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Plugin, Specs, Tensors, TensorSpec
from tp_plugins.epilogue import Epilogue
from tp_plugins.gemm import Gemm
from tp_plugins.launcher import is_hopper

_MIN_TOKENS = 1024
_ALIGNMENT = 8  # values; TMA needs rows of a multiple of 16 bytes


class GatedGemm(Plugin, frozen=True):
    """`gemm` and `then`, which is an `ActAndMul` or an epilogue with that tail and no bias. It takes their inputs.

    In a long step one kernel does both, so gate and up, the widest activations of a layer, never reach memory.
    """

    gemm: Gemm
    then: Epilogue | ActAndMul

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        x = inputs["x"]
        return (TensorSpec((x.shape[0], inputs["weight"].shape[0] // 2), x.dtype),)

    def workspace(self, batch: ForwardBatch, inputs: Specs) -> int:
        """The epilogue's, then the GEMM's output. A rank reserves its memory for the step that needs both."""
        return self.then.workspace(batch, inputs) + self.gemm.outputs(inputs)[0].nbytes

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        (y,) = self.gemm.reference(batch, inputs)
        return self.then.reference(batch, {**inputs, "y": y})

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.gemm.gated_kernels import gated_gemm

        if _takes_one_kernel(batch, inputs["x"], outputs[0]):
            gated_gemm(batch, self.then, inputs, outputs[0], workspace)
            return
        specs = {role: TensorSpec.of(tensor) for role, tensor in inputs.items()}
        y = self.gemm.outputs(specs)[0].inside(workspace, self.then.workspace(batch, specs))
        self.gemm.launch(batch, inputs, [y], workspace)
        self.then.launch(batch, {**inputs, "y": y}, outputs, workspace)


def _takes_one_kernel(batch: ForwardBatch, x: Tensor, out: Tensor) -> bool:
    suits = x.element_size() == 2 and not (x.shape[1] % _ALIGNMENT or out.shape[1] % _ALIGNMENT)
    return len(x) >= _MIN_TOKENS and suits and not (batch.decoding or batch.general) and is_hopper(x.device)
