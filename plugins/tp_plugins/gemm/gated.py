"""The GEMM of gate and up, together with its adapters and the activation."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from torch import Tensor

from tp_plugins.activation import ActAndMul
from tp_plugins.adapter_table import USUAL_RANK
from tp_plugins.batch import GEMM_TILE, ForwardBatch
from tp_plugins.contract import Plugin, Specs, Tensors, TensorSpec
from tp_plugins.epilogue import Epilogue
from tp_plugins.gemm import Gemm
from tp_plugins.launcher import is_hopper

_MIN_WAVES = 12  # of tiles; with fewer, one kernel gains too little
_MIN_USE = 0.94  # of the SMs. cuBLAS has other tiles for a shape whose last wave would be mostly empty.


class GatedGemm(Plugin, frozen=True):
    """`gemm` and `then`, which is an `ActAndMul` or an epilogue with that tail and no bias. It takes their inputs.

    In a long step one kernel does both, so gate and up, the widest activations of a layer, never reach memory. It
    applies one adapter in each tile of tokens, and leaves the other adapters' tokens to the epilogue's own kernel.
    """

    gemm: Gemm
    then: Epilogue | ActAndMul

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        x = inputs["x"]
        return (TensorSpec((x.shape[0], inputs["weight"].shape[0] // 2), x.dtype),)

    def workspace(self, batch: ForwardBatch, inputs: Specs) -> int:
        """The GEMM's output, then the epilogue's workspace."""
        return self.gemm.outputs(inputs)[0].nbytes + self.then.workspace(batch, inputs)

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        (y,) = self.gemm.reference(batch, inputs)
        return self.then.reference(batch, {**inputs, "y": y})

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        y = self.gemm.outputs({role: TensorSpec.of(tensor) for role, tensor in inputs.items()})[0].inside(workspace)
        inputs, workspace = {**inputs, "y": y}, workspace[y.nbytes :]
        possible, pays = _one_kernel_can_run(batch, inputs["x"], outputs[0]), _fills_its_waves(batch, outputs[0])
        if possible and (pays or batch.launcher.compile_only):
            self._launch_one_kernel(batch, inputs, outputs[0], workspace)
        if not (possible and pays) or batch.launcher.compile_only:
            self.gemm.launch(batch, inputs, [y], workspace)
            self.then.launch(batch, inputs, outputs, workspace)

    def _launch_one_kernel(self, batch: ForwardBatch, inputs: Tensors, out: Tensor, workspace: Tensor) -> None:
        from tp_plugins.gemm.gated_kernels import gated_gemm
        from tp_plugins.lora.kernels import shrink

        if isinstance(then := self.then, Epilogue):
            shrunk = shrink(batch, inputs["x"], then.module, len(then.widths), workspace, overlap_gemm=False)
            gated_gemm(batch, then, inputs, shrunk, out)
            then.expand(dataclasses.replace(batch, tiles=batch.other_tiles), shrunk, inputs, [out])
        else:
            gated_gemm(batch, then, inputs, None, out)


def _one_kernel_can_run(batch: ForwardBatch, x: Tensor, out: Tensor) -> bool:
    """TMA needs rows of a multiple of 16 bytes, the kernel masks no columns, and higher ranks would spill."""
    suits = x.element_size() == 2 and not (x.shape[1] % 8 or out.shape[1] % GEMM_TILE)
    return suits and not batch.decoding and batch.rank_limit == USUAL_RANK and is_hopper(x.device)


def _fills_its_waves(batch: ForwardBatch, out: Tensor) -> bool:
    tiles, at_once = -(-len(out) // GEMM_TILE) * (out.shape[1] // GEMM_TILE), batch.launcher.multiprocessors
    waves = -(-tiles // at_once)
    return waves >= _MIN_WAVES and out.numel() >= _MIN_USE * waves * at_once * GEMM_TILE**2
