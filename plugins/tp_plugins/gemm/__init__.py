"""The 16- and 32-bit GEMM."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import BaseGemm, Specs, Tensors, TensorSpec
from tp_plugins.gemm.tiling import split_k_tiling


class Gemm(BaseGemm, frozen=True):
    """`x` [tokens, K] and `weight` [N, K] -> x weight^T.

    A few tokens go through a split-K kernel when an epilogue follows to sum the splits; more go through cuBLAS.
    """

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        x, (width, depth) = inputs["x"], inputs["weight"].shape
        tokens = x.shape[0]
        tiling = split_k_tiling(tokens, width, depth, x.dtype.itemsize) if self.partials else None
        if tiling is None:
            return (TensorSpec((tokens, width), x.dtype),)
        return (TensorSpec((tokens, tiling.splits, width), torch.float32 if tiling.splits > 1 else x.dtype),)

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        return (inputs["x"] @ inputs["weight"].T,)

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.gemm.kernels import split_k_gemm

        if outputs[0].dim() == 3:
            split_k_gemm(batch, inputs["x"], inputs["weight"], outputs[0])
        elif not batch.launcher.compile_only:
            torch.mm(inputs["x"], inputs["weight"].T, out=outputs[0])

    def dense_rows(self, inputs: Tensors, start: int, stop: int) -> Tensor:
        return inputs["weight"][start:stop]
