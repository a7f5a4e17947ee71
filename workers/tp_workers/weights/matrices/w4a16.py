"""4-bit weights with a scale and a zero point for each group of inputs, in the forms that checkpoints store."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

import msgspec
import torch
from torch import Tensor

from tp_plugins.errors import ModelError
from tp_workers.weights.matrices.reading import Named
from tp_workers.weights.matrices.w4a8 import channel_grid
from tp_workers.weights.sources import Files, Range, Slice

_CPU = torch.device("cpu")
_RUN_CODES = 32 << 20  # unpacked at a time

# How GPTQ's `qzeros` hold the zero points: as they are, each less one modulo 16, or each word less 0x11111111.
ZeroConvention = Literal["exact", "wrapped", "borrowed"]


class Rows(NamedTuple):
    """W = (codes - zeros) * scales, with each column's group."""

    codes: Tensor  # uint8 [n, K]
    scales: Tensor  # float32 [n, groups]
    zeros: Tensor  # [n, groups]


class W4A16Matrix(msgspec.Struct, frozen=True, tag=True):
    """A weight [N, K] in some stored form."""

    shape: tuple[int, int]
    group_size: int
    weight: Named

    scheme = "W4A16"  # one GEMM can hold any of them

    def column_groups(self, files: Files) -> Tensor:
        """[K] on the CPU, the group of each input."""
        return torch.arange(self.shape[1]) // self.group_size

    def runs(self, rows: Range, files: Files, device: torch.device) -> Iterator[Rows]:
        """Consecutive runs of these rows."""
        raise NotImplementedError


class RoundedToNearest(W4A16Matrix, frozen=True):
    """Floats, quantised as they are read. `shuffled` scatters the groups as act-order does, for benchmarks."""

    shuffled: bool = False

    def column_groups(self, files: Files) -> Tensor:
        groups = super().column_groups(files)
        if self.shuffled:  # alike for the layers that read one input
            return groups[torch.randperm(len(groups), generator=torch.Generator().manual_seed(0))]
        return groups

    def runs(self, rows: Range, files: Files, device: torch.device) -> Iterator[Rows]:
        groups = self.column_groups(files).to(device)
        members = groups.argsort(stable=True)
        members = torch.cat([members, members[-1:].expand(-len(members) % self.group_size)])
        for _, chunk in self.weight.runs(rows, files, device):
            for run in self.weight.finite(chunk).split(max(1, _RUN_CODES // self.shape[1])):
                low, high = run[:, members].unflatten(1, (-1, self.group_size)).aminmax(dim=2)
                scales, offsets = channel_grid(low.float(), high.float())
                zeros = (offsets / scales).round()
                codes = (run / scales[:, groups]).round_().add_(zeros[:, groups]).clamp_(0, 15)
                yield Rows(codes.to(torch.uint8), scales, zeros)


class _Packed(W4A16Matrix, frozen=True):
    """Eight codes in each int32. With `g_idx`, that gives each input's group."""

    scales: Named
    zeros: Named | None
    g_idx: Named | None = None

    def column_groups(self, files: Files) -> Tensor:
        if self.g_idx is None:
            return super().column_groups(files)
        groups, count = self.g_idx.read(files, _CPU).flatten().long(), self._num_groups
        if groups.min() < 0 or groups.max() >= count:
            raise ModelError(f"the tensor {self.g_idx.name} names groups outside the {count} of {self.scales.name}")
        return groups

    @property
    def _num_groups(self) -> int:
        return torch.Size(self.scales.source.shape).numel() // self.shape[0]

    def runs(self, rows: Range, files: Files, device: torch.device) -> Iterator[Rows]:
        """Some quantisers write negative scales on purpose, and zero for a group of zeros."""
        scales, zeros = self._tables(self.scales.numbers(files, device), files, device)
        start = rows.start
        for codes in self._codes(rows, files, device):
            ours, start = slice(start, start + len(codes)), start + len(codes)
            yield Rows(codes, scales[ours], zeros[ours])

    def _tables(self, scales: Tensor, files: Files, device: torch.device) -> tuple[Tensor, Tensor]:
        """The scales, which come flat, and the zero points, both as [N, groups]."""
        raise NotImplementedError

    def _codes(self, rows: Range, files: Files, device: torch.device) -> Iterator[Tensor]:
        raise NotImplementedError

    def _word_columns(self, columns: Range, files: Files, device: torch.device) -> tuple[Tensor, ...]:
        """These columns of a weight that is stored transposed, a few at a time."""
        words = Slice(self.weight.source, None, columns).read(files, torch.int32, device)
        return words.split(max(1, _RUN_CODES // (8 * len(words))), dim=1)


class AwqMatrix(_Packed, frozen=True):
    """`qweight` [K, N / 8], `qzeros` [groups, N / 8] and `scales` [groups, N]."""

    def _tables(self, scales: Tensor, files: Files, device: torch.device) -> tuple[Tensor, Tensor]:
        assert self.zeros is not None
        zeros = _awq_nibbles(self.zeros.read(files, device).view(self._num_groups, -1))
        return scales.view(self._num_groups, -1).T, zeros.T

    def _codes(self, rows: Range, files: Files, device: torch.device) -> Iterator[Tensor]:
        start = rows.start // 8 * 8
        for words in self._word_columns(Range(start // 8, -(-rows.stop // 8)), files, device):
            yield _awq_nibbles(words).T[max(0, rows.start - start) : rows.stop - start]
            start += 8 * words.shape[1]


class GptqMatrix(_Packed, frozen=True):
    """`qweight` [K / 8, N], `qzeros` [groups, N / 8] and `scales` [groups, N]."""

    convention: ZeroConvention = "exact"

    def _tables(self, scales: Tensor, files: Files, device: torch.device) -> tuple[Tensor, Tensor]:
        assert self.zeros is not None
        words = self.zeros.read(files, device).view(self._num_groups, -1)
        zeros = _nibbles(words + 0x11111111 if self.convention == "borrowed" else words)
        return scales.view(self._num_groups, -1).T, ((zeros + 1) & 15 if self.convention == "wrapped" else zeros).T

    def _codes(self, rows: Range, files: Files, device: torch.device) -> Iterator[Tensor]:
        for words in self._word_columns(rows, files, device):
            yield _nibbles(words.T)[:, : self.shape[1]]


class PackQuantizedMatrix(_Packed, frozen=True):
    """compressed-tensors' `weight_packed` [N, K / 8] and `weight_scale` [N, groups]. A nibble is a signed value plus 8.

    `weight_zero_point` is absent, packed likewise as [N / 8, groups], or in early files int8 [N, groups].
    """

    def _tables(self, scales: Tensor, files: Files, device: torch.device) -> tuple[Tensor, Tensor]:
        scales = scales.view(self.shape[0], -1)
        if self.zeros is None:
            return scales, torch.full_like(scales, 8)
        zeros = self.zeros.read(files, device).view(-1, self._num_groups)
        if zeros.dtype == torch.int32:
            return scales, _nibbles(zeros.T).T
        if zeros.min() < -8 or zeros.max() > 7:
            raise ModelError(f"the tensor {self.zeros.name} holds zero points that do not fit 4 bits")
        return scales, zeros + 8

    def _codes(self, rows: Range, files: Files, device: torch.device) -> Iterator[Tensor]:
        for _, words in self.weight.runs(rows, files, device):
            yield _nibbles(words)[:, : self.shape[1]]


def _nibbles(words: Tensor) -> Tensor:
    """int32 [n, m] -> uint8 [n, 8 m], the lowest bits first."""
    pairs = words.flatten().contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], dim=1).view(len(words), -1)


def _awq_nibbles(words: Tensor) -> Tensor:
    """AWQ puts the even values of eight in a word's low half, and the odd ones in its high half."""
    return _nibbles(words).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1)


AnyW4A16Matrix = AwqMatrix | GptqMatrix | PackQuantizedMatrix | RoundedToNearest
