"""QServe's GEMM: 4-bit weights and int8 activations, summed in int32."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import BaseGemm, Specs, Tensors, TensorSpec
from tp_plugins.errors import ModelError
from tp_plugins.qserve_gemm.packing import unpack, unpack_groups
from tp_plugins.quantize import GROUP
from tp_plugins.quantize.tiling import FEW_TOKENS, qserve_tiling

VERSION = 1  # of the operands' layout
VECTOR_TOKENS = 4


class QServeGemm(BaseGemm, frozen=True):
    """`x`, `act_scales` and `act_sums` from `Quantize`, and `weight` [N, padded K / 2] -> x W^T in `dtype`.

    Per channel, W = code * `s1_scales` - `s1_szeros`, both float32 [N]. With `groups` [N, padded K / 128] in place of
    `s1_szeros`, W = (code * step + floor) * `s1_scales`, where the bracket fits int8. packing.py has the layouts. The
    real inputs are the `features` columns from `offset`. The workspace is 0 bytes: splits of K go to the output.
    """

    dtype: str
    features: int
    offset: int = 0
    version: int = VERSION

    def __post_init__(self) -> None:
        if self.version != VERSION:
            raise ModelError(f"the QServe plugin was saved as version {self.version}, not {VERSION}; build it again")

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        (tokens, depth), width, dtype = inputs["x"].shape, inputs["weight"].shape[0], getattr(torch, self.dtype)
        if not self.partials or tokens > FEW_TOKENS:
            return (TensorSpec((tokens, width), dtype),)
        splits = 1 if tokens <= VECTOR_TOKENS else qserve_tiling(tokens, width, depth, True).splits
        return (TensorSpec((tokens, splits, width), torch.float32 if splits > 1 else dtype),)

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        y = inputs["x"].float() @ _integers(inputs, slice(None)).T * inputs["s1_scales"] * inputs["act_scales"]
        if "s1_szeros" in inputs:
            y -= torch.outer(inputs["act_sums"], inputs["s1_szeros"])
        return (y.to(getattr(torch, self.dtype)),)

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.qserve_gemm.kernels import qserve_gemm
        from tp_plugins.qserve_gemm.vector import qserve_gemv

        tokens, depth = inputs["x"].shape
        if tokens <= VECTOR_TOKENS:
            qserve_gemv(batch, inputs, outputs[0])
        else:
            qserve_gemm(batch, inputs, outputs[0], qserve_tiling(tokens, len(inputs["weight"]), depth, self.partials))

    def dense_rows(self, inputs: Tensors, start: int, stop: int) -> Tensor:
        weight = inputs["weight"][start:stop]
        if weight.is_cuda:
            from tp_plugins.qserve_gemm.kernels import dense_rows

            rows = weight.new_empty(len(weight), 2 * weight.shape[1], dtype=getattr(torch, self.dtype))
            dense_rows(inputs, start, rows)
        else:
            rows = _integers(inputs, slice(start, stop)) * inputs["s1_scales"][start:stop, None]
            if "s1_szeros" in inputs:
                rows -= inputs["s1_szeros"][start:stop, None]
        return rows[:, self.offset : self.offset + self.features]


def _integers(inputs: Tensors, rows: slice) -> Tensor:
    """What the tensor cores multiply by, as floats."""
    codes = unpack(inputs["weight"][rows]).float()
    if "groups" in inputs:
        steps, floors = unpack_groups(inputs["groups"][rows, :, None])
        codes.unflatten(1, (-1, GROUP)).mul_(steps).add_(floors)
    return codes
