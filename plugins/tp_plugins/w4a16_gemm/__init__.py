"""The W4A16 GEMM: 4-bit weights with a scale and a zero point for each group, and activations as they are."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import BaseGemm, Specs, Tensors, TensorSpec
from tp_plugins.launcher import Launcher
from tp_plugins.tensors import dtype_of
from tp_plugins.w4a16_gemm import tiling
from tp_plugins.w4a16_gemm.packing import unpack, unpack_groups

_REFERENCE_ROWS = 4096  # widened to float32 at a time


class W4A16Gemm(BaseGemm, frozen=True):
    """`x` [tokens, features], `qweight` [N, K / 8] and `groups` [N, K / group size] -> x W^T.

    W = (code - zero point) * scale, in groups of 32, 64 or 128 stored columns; packing.py has the layouts. Where a
    group's inputs are not neighbours (act-order) or do not fill it, `order` [K] gives the column of `x` for each stored
    column, and `features` for padding.
    """

    dtype: str
    features: int

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        x, (width, words) = inputs["x"], inputs["qweight"].shape
        tokens, depth = x.shape[0], 8 * words
        if not self.partials or tokens > tiling.FEW_TOKENS:
            return (TensorSpec((tokens, width), x.dtype),)
        if self.takes_vector_kernel(x):
            splits = tiling.vector_tiling(tokens, width, depth).splits(depth)
        else:
            splits = tiling.mma_tiling(tokens, width, depth, x.dtype.itemsize, True).splits
        return (TensorSpec((tokens, splits, width), torch.float32 if splits > 1 else x.dtype),)

    def takes_vector_kernel(self, x: TensorSpec | Tensor) -> bool:
        return self.partials and x.shape[0] <= tiling.VECTOR_TOKENS and x.dtype.itemsize == 2

    def workspace(self, batch: ForwardBatch, inputs: Specs) -> int:
        """`x` in the weight's order if there is one, then the dequantised weight if cuBLAS is to read it."""
        x, (width, words) = inputs["x"], inputs["qweight"].shape
        rows = (x.shape[0] if "order" in inputs else 0) + (width if x.shape[0] > tiling.FUSED_TOKENS else 0)
        return rows * 8 * words * x.dtype.itemsize

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        x = inputs["x"]
        ordered = (functional.pad(x, (0, 1))[:, inputs["order"]] if "order" in inputs else x).float()
        parts = map(_dequantize, inputs["qweight"].split(_REFERENCE_ROWS), inputs["groups"].split(_REFERENCE_ROWS))
        return (torch.cat([ordered @ rows.T for rows in parts], dim=1).to(x.dtype),)

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.w4a16_gemm.kernels import dequantize, mma_gemm, reorder
        from tp_plugins.w4a16_gemm.vector import gemv

        x, weight, groups = reorder(batch, inputs, workspace), inputs["qweight"], inputs["groups"]
        (tokens, depth), width = x.shape, len(weight)
        if self.takes_vector_kernel(x):
            gemv(batch, x, weight, groups, outputs[0])
        elif tokens <= tiling.FUSED_TOKENS:
            tile = tiling.mma_tiling(tokens, width, depth, x.element_size(), self.partials, batch.launcher.roomy)
            mma_gemm(batch, x, weight, groups, outputs[0], tile)
        else:
            dense = TensorSpec((width, depth), x.dtype).inside(workspace, x.nbytes if "order" in inputs else 0)
            dequantize(batch.launcher, weight, groups, dense)
            if not batch.launcher.compile_only:
                torch.mm(x, dense.T, out=outputs[0])

    def dense_rows(self, inputs: Tensors, start: int, stop: int) -> Tensor:
        weight, groups = inputs["qweight"][start:stop], inputs["groups"][start:stop]
        if weight.is_cuda:
            from tp_plugins.w4a16_gemm.kernels import dequantize

            rows = weight.new_empty(len(weight), 8 * weight.shape[1], dtype=dtype_of(self.dtype))
            dequantize(Launcher(), weight, groups, rows)
        else:
            rows = _dequantize(weight, groups)
        if "order" not in inputs:
            return rows
        restored = rows.new_empty(len(rows), rows.shape[1] + 8)  # room for the padding's column, and aligned rows
        return restored.index_copy_(1, inputs["order"].long(), rows)[:, : self.features]


def _dequantize(weight: Tensor, groups: Tensor) -> Tensor:
    """In float32, and in the stored order."""
    scales, zeros = unpack_groups(groups[:, :, None])
    return unpack(weight).unflatten(1, (scales.shape[1], -1)).float().sub_(zeros).mul_(scales).flatten(1)
