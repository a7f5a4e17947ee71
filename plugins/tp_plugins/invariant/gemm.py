"""The GEMM whose splits of K are the same for any number of tokens."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Specs, Tensors, TensorSpec
from tp_plugins.gemm import Gemm
from tp_plugins.gemm.tiling import split_k_tiling

_TUNED_TOKENS = 64  # every batch takes the splits that suit this one
_ALIGNMENT = 256  # of a split, so that every tile's depth divides it


class InvariantGemm(Gemm, frozen=True):
    """`Gemm` without cuBLAS. With `partials` it always gives [tokens, splits, N], and with `split_k` several splits."""

    split_k: bool = True

    def span(self, width: int, depth: int) -> int:
        """The columns of K in one split."""
        tiling = split_k_tiling(_TUNED_TOKENS, width, depth, 2)
        splits = tiling.splits if tiling and self.partials and self.split_k else 1
        return -(-depth // (splits * _ALIGNMENT)) * _ALIGNMENT

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        x, (width, depth) = inputs["x"], inputs["weight"].shape
        splits = -(-depth // self.span(width, depth))
        shape = (x.shape[0], splits, width) if self.partials else (x.shape[0], width)
        return (TensorSpec(shape, torch.float32 if splits > 1 else x.dtype),)

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.invariant.gemm_kernels import fixed_split_gemm

        fixed_split_gemm(batch, inputs["x"], inputs["weight"], outputs[0], self.span(*inputs["weight"].shape))
