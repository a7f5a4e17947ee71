"""A GEMM of two activations, either of which may be transposed."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Plugin, Specs, Tensors, TensorSpec


class MatMul(Plugin, frozen=True):
    """`a` [M, K] and `b` [K, N] -> a b, through cuBLAS. With `transa`, `a` is [K, M]; with `transb`, `b` is [N, K].

    With `native`, a backend that has a GEMM of its own uses that.
    """

    transa: bool = False
    transb: bool = False
    native: bool = False

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        a, b = inputs["a"], inputs["b"]
        return (TensorSpec((a.shape[self.transa], b.shape[not self.transb]), a.dtype),)

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        return (torch.mm(*self._operands(inputs)),)

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        torch.mm(*self._operands(inputs), out=outputs[0])

    def _operands(self, inputs: Tensors) -> tuple[Tensor, Tensor]:
        a, b = inputs["a"], inputs["b"]
        return a.T if self.transa else a, b.T if self.transb else b
