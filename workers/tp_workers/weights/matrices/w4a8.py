"""4-bit weights: what they are once decoded, and rounding to nearest."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import torch
from torch import Tensor
from torch.nn import functional

from tp_plugins.quantize import GROUP, SMALLEST_MAXIMUM
from tp_workers.weights.matrices.reading import Named
from tp_workers.weights.sources import Files, Range

PROTECTED = 119  # the largest int8 weight before grouping, so that rounding to a group's step cannot overflow


@dataclass(frozen=True)
class Rows:
    """Per channel, W = codes * scales - zeros. In groups, W = (codes * steps + floors) * scales."""

    codes: Tensor  # uint8 [n, K]
    scales: Tensor  # float32 [n]
    zeros: Tensor | None = None  # float32 [n]
    steps: Tensor | None = None  # [n, groups]
    floors: Tensor | None = None  # [n, groups]


def in_groups(values: Tensor) -> Tensor:
    """[n, K] -> [n, groups, GROUP]. A short last group repeats its last value, which leaves its range as it is."""
    missing = -values.shape[1] % GROUP
    padded = functional.pad(values[None], (0, missing), "replicate")[0] if missing else values
    return padded.unflatten(1, (-1, GROUP))


def channel_grid(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The scales and zeros of 16 levels that include 0 and reach from about `low` to about `high`."""
    low, high = low.clamp(max=0), high.clamp(min=0)
    scales = (high - low).clamp(min=SMALLEST_MAXIMUM) / 15
    return scales, (-low / scales).round() * scales


def round_to_nearest(weight: Tensor, grouped: bool) -> Rows:
    if not grouped:
        scales, zeros = channel_grid(*weight.aminmax(dim=1))
        return Rows(((weight + zeros[:, None]) / scales[:, None]).round_().clamp_(0, 15).to(torch.uint8), scales, zeros)
    scales = weight.abs().amax(1).clamp(min=SMALLEST_MAXIMUM) / PROTECTED
    whole = in_groups((weight / scales[:, None]).round_())
    floors, tops = whole.aminmax(dim=2)
    steps = ((tops - floors) / 15).round().clamp(min=1)
    codes = ((whole - floors[..., None]) / steps[..., None]).round_().clamp_(0, 15).to(torch.uint8)
    return Rows(codes.flatten(1)[:, : weight.shape[1]], scales, steps=steps, floors=floors)


class W4A8Matrix(msgspec.Struct, frozen=True, tag=True):
    """A weight [N, K] in some stored form."""

    shape: tuple[int, int]
    grouped: bool
    weight: Named

    @property
    def scheme(self) -> str:
        """Equal for matrices that one GEMM can hold."""
        return "W4A8 in groups" if self.grouped else "W4A8 per channel"

    def runs(self, rows: Range, files: Files, device: torch.device) -> Iterator[Rows]:
        """Consecutive runs of these rows."""
        raise NotImplementedError


class Unrounded(W4A8Matrix, frozen=True):
    """Floats, quantised as they are read."""

    def runs(self, rows: Range, files: Files, device: torch.device) -> Iterator[Rows]:
        for _, run in self.weight.runs(rows, files, device):
            yield round_to_nearest(self.weight.finite(run).float(), self.grouped)
