"""How a rank makes its weights from sources. A new stored format adds a recipe to `AnyRecipe`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
import torch
from torch import Tensor

from tp_plugins.contract import TensorSpec
from tp_workers.communicators import Communicator, Group
from tp_workers.sources import Files, Slice, dtype_of


@dataclass(frozen=True)
class Context:
    """What a rank has before it has weights."""

    device: torch.device
    files: Files
    communicators: Mapping[Group, Communicator]


class Recipe(msgspec.Struct, frozen=True, tag=True):
    """Makes tensors, by role. Every rank loads its recipes in the same order, so one may run a collective."""

    def specs(self) -> dict[str, TensorSpec]:
        raise NotImplementedError

    def load(self, context: Context) -> dict[str, Tensor]:
        raise NotImplementedError


class Stacked(Recipe, frozen=True):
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


class Angles(Recipe, frozen=True):
    """The cosines and sines of position times frequency, with the product rounded to float32 as transformers does."""

    frequencies: tuple[float, ...]
    positions: int

    def specs(self) -> dict[str, TensorSpec]:
        return {"angles": TensorSpec((self.positions, 2 * len(self.frequencies)), torch.float32)}

    def load(self, context: Context) -> dict[str, Tensor]:
        positions = torch.arange(self.positions, dtype=torch.float32, device=context.device)
        angles = torch.outer(positions, torch.tensor(self.frequencies, device=context.device))
        return {"angles": torch.cat([angles.cos(), angles.sin()], dim=1)}


AnyRecipe = (
    Angles
    | Stacked
)  # fmt: skip
