"""A rank's part of a layer's experts, stacked as `FusedMoe` reads them. They are read one expert at a time."""

from __future__ import annotations

import math

import msgspec
import torch
from torch import Tensor

from tp_plugins.contract import TensorSpec
from tp_plugins.quantize import FP8, GROUP
from tp_plugins.tensors import dtype_of
from tp_workers.weights.matrices.fp8 import Fp8Matrix
from tp_workers.weights.sources import Files, Range, Slice


class StackedExperts(msgspec.Struct, frozen=True, tag=True):
    """[experts, N] or [experts, N, K], where each expert is its slices, one below the other."""

    role: str
    experts: tuple[tuple[Slice, ...], ...]
    dtype: str
    transposed: bool = False  # the slices are [K, N]
    interleaved: bool = False  # the even rows of N are to come before the odd ones

    def specs(self) -> dict[str, TensorSpec]:
        rows, rest = sum(part.shape[0] for part in self.experts[0]), self.experts[0][0].shape[1:]
        shape = (rows, math.prod(rest)) if rest else (rows,)
        whole = len(self.experts), *(shape[::-1] if self.transposed else shape)
        return {self.role: TensorSpec(whole, dtype_of(self.dtype))}

    def load(self, files: Files, device: torch.device) -> dict[str, Tensor]:
        whole = self.specs()[self.role].empty(device)
        for parts, target in zip(self.experts, whole, strict=True):
            values = torch.cat([part.read(files, whole.dtype, device) for part in parts])
            values = values.T if self.transposed else values.view(target.shape)
            target.copy_(torch.cat([values[::2], values[1::2]]) if self.interleaved else values)
        return {self.role: whole}


class Fp8Experts(msgspec.Struct, frozen=True, tag=True):
    """`columns` of these rows of matrices, which make up the experts in turn, and a row's scales.

    A block's scale is repeated for each `scale_group` columns, so that ranks may divide a block.
    """

    role: str
    experts: int
    parts: tuple[tuple[Fp8Matrix, Range], ...]
    columns: Range
    scale_group: int

    @property
    def _groups(self) -> Range:
        if not self.parts[0][0].grouped:
            return Range(0, 1)
        return Range(self.columns.start // self.scale_group, -(-self.columns.stop // self.scale_group))

    def specs(self) -> dict[str, TensorSpec]:
        shape = self.experts, sum(len(rows) for _, rows in self.parts) // self.experts
        return {
            self.role: TensorSpec((*shape, len(self.columns)), FP8),
            f"{self.role}_scales": TensorSpec((*shape, len(self._groups)), torch.float32),
        }

    def load(self, files: Files, device: torch.device) -> dict[str, Tensor]:
        made, done = {role: spec.empty(device) for role, spec in self.specs().items()}, 0
        all_codes, all_scales = (tensor.flatten(0, 1) for tensor in made.values())
        for matrix, rows in self.parts:
            for codes, scales in matrix.runs(rows, files, device):
                ours, done = slice(done, done + len(codes)), done + len(codes)
                all_codes.view(torch.uint8)[ours] = codes.view(torch.uint8)[:, self.columns.slice]
                all_scales[ours] = scales.repeat_interleave(GROUP // self.scale_group, 1)[:, self._groups.slice]
        return made
