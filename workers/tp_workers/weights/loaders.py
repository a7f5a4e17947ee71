"""How a rank makes its weights from sources. A new stored format adds a loader to `AnyWeightLoader`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
import torch
from torch import Tensor
from torch.nn import functional

from tp_plugins.all_reduce import PeerBuffers
from tp_plugins.contract import TensorSpec
from tp_plugins.qserve_gemm.packing import pack, pack_groups
from tp_plugins.quantize import FP8, GROUP, padded_depth
from tp_plugins.tensors import dtype_of
from tp_workers.distributed import Communicator, Group
from tp_workers.weights.matrices.experts import Fp8Experts, StackedExperts
from tp_workers.weights.matrices.fp8 import Fp8Matrix
from tp_workers.weights.matrices.reading import Named
from tp_workers.weights.matrices.w4a8_files import AnyW4A8Matrix
from tp_workers.weights.matrices.w4a16_shard import W4A16Shard
from tp_workers.weights.sources import Files, Range, Slice


@dataclass(frozen=True)
class Context:
    """What a rank has before it has weights."""

    device: torch.device
    files: Files
    communicators: Mapping[Group, Communicator]
    peer_buffers: PeerBuffers | None = None  # with `all_reduce="peer"`, for the all-reduces of graphs


class WeightLoader(msgspec.Struct, frozen=True, tag=True):
    """Makes tensors, by role. Every rank loads its loaders in the same order, so one may run a collective."""

    def specs(self) -> dict[str, TensorSpec]:
        raise NotImplementedError

    def load(self, context: Context) -> dict[str, Tensor]:
        raise NotImplementedError


class Stacked(WeightLoader, frozen=True):
    """Slices, one below the other."""

    parts: tuple[Slice, ...]
    dtype: str
    role: str = "weight"

    def specs(self) -> dict[str, TensorSpec]:
        shape = (sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:])
        return {self.role: TensorSpec(shape, dtype_of(self.dtype))}

    def load(self, context: Context) -> dict[str, Tensor]:
        whole = self.specs()[self.role].empty(context.device)
        for part, target in zip(self.parts, whole.split([part.shape[0] for part in self.parts]), strict=True):
            part.read_into(target, context.files)
        return {self.role: whole}


class Angles(WeightLoader, frozen=True):
    """The cosines and sines of position times frequency, with the product rounded to float32 as transformers does."""

    frequencies: tuple[float, ...]
    positions: int
    factor: float = 1.0  # multiplies both

    def specs(self) -> dict[str, TensorSpec]:
        return {"angles": TensorSpec((self.positions, 2 * len(self.frequencies)), torch.float32)}

    def load(self, context: Context) -> dict[str, Tensor]:
        positions = torch.arange(self.positions, dtype=torch.float32, device=context.device)
        angles = torch.outer(positions, torch.tensor(self.frequencies, device=context.device))
        return {"angles": torch.cat([angles.cos(), angles.sin()], dim=1).mul_(self.factor)}


class _Quantized(WeightLoader, frozen=True):
    """Some `columns` of quantised matrices, stored from column `offset` of rows that are padded to whole groups."""

    columns: Range
    offset: int

    @property
    def _depth(self) -> int:
        return padded_depth(self.offset, len(self.columns))

    @property
    def _groups(self) -> slice:
        return slice(self.columns.start // GROUP, -(-self.columns.stop // GROUP))

    def _cut(self, codes: Tensor) -> Tensor:
        margins = self.offset, self._depth - self.offset - len(self.columns)
        return functional.pad(codes.view(torch.uint8)[:, self.columns.slice], margins)


class Fp8Weights(_Quantized, frozen=True):
    """Rows of matrices, one below the other, as `Fp8Gemm` reads them. Every row keeps its own scales."""

    parts: tuple[tuple[Fp8Matrix, Range], ...]

    def specs(self) -> dict[str, TensorSpec]:
        width = sum(len(rows) for _, rows in self.parts)
        groups = self._depth // GROUP if self.parts[0][0].grouped else 1
        return {
            "weight": TensorSpec((width, self._depth), FP8),
            "weight_scales": TensorSpec((groups, width), torch.float32),
        }

    def load(self, context: Context) -> dict[str, Tensor]:
        made, done = {role: spec.empty(context.device) for role, spec in self.specs().items()}, 0
        for matrix, rows in self.parts:
            for codes, scales in matrix.runs(rows, context.files, context.device):
                ours, done = slice(done, done + len(codes)), done + len(codes)
                made["weight"].view(torch.uint8)[ours] = self._cut(codes)
                made["weight_scales"][:, ours] = (scales[:, self._groups] if matrix.grouped else scales).T
        return made


class InputScale(WeightLoader, frozen=True):
    """The static scale of an input: the largest of those of the layers that share it."""

    parts: tuple[Named, ...]

    def specs(self) -> dict[str, TensorSpec]:
        return {"input_scale": TensorSpec((1,), torch.float32)}

    def load(self, context: Context) -> dict[str, Tensor]:
        scales = torch.cat([part.scales(context.files, context.device) for part in self.parts])
        return {"input_scale": scales.amax(0, keepdim=True)}


class QServeWeights(_Quantized, frozen=True):
    """Rows of matrices, one below the other, as `QServeGemm` reads them."""

    parts: tuple[tuple[AnyW4A8Matrix, Range], ...]

    def specs(self) -> dict[str, TensorSpec]:
        width = sum(len(rows) for _, rows in self.parts)
        channels = TensorSpec((width,), torch.float32)
        specs = {"weight": TensorSpec((width, self._depth // 2), torch.uint8), "s1_scales": channels}
        if self.parts[0][0].grouped:
            return specs | {"groups": TensorSpec((width, self._depth // GROUP), torch.int16)}
        return specs | {"s1_szeros": channels}

    def load(self, context: Context) -> dict[str, Tensor]:
        made, done = {role: spec.empty(context.device) for role, spec in self.specs().items()}, 0
        for matrix, rows in self.parts:
            for run in matrix.runs(rows, context.files, context.device):
                ours, done = slice(done, done + len(run.codes)), done + len(run.codes)
                made["weight"][ours], made["s1_scales"][ours] = pack(self._cut(run.codes)), run.scales
                if run.zeros is not None:
                    made["s1_szeros"][ours] = run.zeros
                if run.steps is not None and run.floors is not None:
                    made["groups"][ours] = pack_groups(run.steps, run.floors)[:, self._groups]
        return made


class W4A16Weights(WeightLoader, frozen=True):
    """Rows of matrices, one below the other, as `W4A16Gemm` reads them."""

    shard: W4A16Shard

    def specs(self) -> dict[str, TensorSpec]:
        return self.shard.specs()

    def load(self, context: Context) -> dict[str, Tensor]:
        return self.shard.load(context.files, context.device)


class ExpertWeights(WeightLoader, frozen=True):
    """A tensor of `FusedMoe`, with its scales if it is in FP8."""

    stack: StackedExperts | Fp8Experts

    def specs(self) -> dict[str, TensorSpec]:
        return self.stack.specs()

    def load(self, context: Context) -> dict[str, Tensor]:
        return self.stack.load(context.files, context.device)


AnyWeightLoader = (
    Angles
    | ExpertWeights
    | Fp8Weights
    | InputScale
    | QServeWeights
    | Stacked
    | W4A16Weights
)  # fmt: skip
