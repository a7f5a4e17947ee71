"""Reading weights and scales, with errors that name the tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator

import msgspec
import torch
from torch import Tensor

from tp_plugins.errors import ModelError
from tp_plugins.tensors import dtype_of
from tp_workers.weights.sources import Files, Range, Slice, Source


class Named(msgspec.Struct, frozen=True):
    name: str
    source: Source

    def runs(self, rows: Range, files: Files, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
        """Consecutive runs of these rows in the stored type, each with its row numbers."""
        first = rows.start
        for chunk in self.source.chunks(rows, files, device):
            yield slice(first, first + len(chunk)), chunk.to(device)
            first += len(chunk)

    def read(self, files: Files, device: torch.device) -> Tensor:
        return Slice(self.source).read(files, dtype_of(self.source.dtype), device)

    def numbers(self, files: Files, device: torch.device) -> Tensor:
        """Every value, flat and in float32."""
        return self.finite(self.read(files, device).float().flatten())

    def scales(self, files: Files, device: torch.device) -> Tensor:
        """Like `numbers`, and positive."""
        values = self.numbers(files, device)
        if (smallest := values.min().item()) <= 0:
            raise ModelError(f"the tensor {self.name} holds the scale {smallest:g}, but scales must be above zero")
        return values

    def finite(self, values: Tensor) -> Tensor:
        if not math.isfinite(values.abs().max().item()):
            raise ModelError(f"the tensor {self.name} holds NaN or infinity")
        return values
