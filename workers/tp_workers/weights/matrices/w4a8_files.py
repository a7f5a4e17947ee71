"""4-bit weights as checkpoints store them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

import torch
from msgspec.structs import replace
from torch import Tensor

from tp_plugins.errors import ModelError
from tp_plugins.qserve_gemm.packing import TILE, unpack, unpack_qserve, unpermute_channels
from tp_plugins.quantize import GROUP
from tp_plugins.tensors import dtype_of
from tp_workers.weights.matrices.reading import Named
from tp_workers.weights.matrices.w4a8 import Rows, Unrounded, W4A8Matrix, in_groups
from tp_workers.weights.sources import Files, Range, Slice

_SAMPLE_ROWS = 1024
_CLEAR_LEAD = 2.5  # normal weights give about 9


class Packed(W4A8Matrix, frozen=True):
    """QServe's operands. `zeros` is `s1_szeros`, or with `steps` (`s2_scales`) it is `s2_zeros`.

    With `tiled`, the weight is in QServe's tiles, and the groups' channels are permuted within each `run`. Without,
    the weight is as our kernels read it. A `run` of 0 permutes nothing.
    """

    scales: Named
    zeros: Named
    steps: Named | None = None
    tiled: bool = True
    run: int = 32

    def runs(self, rows: Range, files: Files, device: torch.device) -> Iterator[Rows]:
        codes, scales = self.codes(rows, files, device), self.scales.scales(files, device)[rows.slice]
        if self.grouped:
            steps, floors = self.tables(rows, files, device)
            yield _within_int8(Rows(codes, scales, steps=steps, floors=floors), self.zeros.name)
        else:
            yield Rows(codes, scales, self.zeros.numbers(files, device)[rows.slice])

    def codes(self, rows: Range, files: Files, device: torch.device) -> Tensor:
        grain = TILE if self.tiled else 1
        cover = Range(rows.start // grain * grain, -(-rows.stop // grain) * grain)
        packed = Slice(self.weight.source, cover).read(files, dtype_of(self.weight.source.dtype), device)
        codes = unpack_qserve(packed) if self.tiled else unpack(packed.view(torch.uint8))
        return codes[rows.start - cover.start : rows.stop - cover.start, : self.shape[1]]

    def tables(self, rows: Range, files: Files, device: torch.device) -> tuple[Tensor, Tensor]:
        """The steps and floors [rows, groups], modulo 256."""
        assert self.steps is not None
        steps, floors = (
            unpermute_channels(table.read(files, device).view(-1, self.shape[0]), self.run)[rows.slice].int() & 255
            for table in (self.steps, self.zeros)
        )
        if steps.min() == 0:
            raise ModelError(f"the tensor {self.steps.name} holds the scale 0, but scales must be above zero")
        return steps, floors


class OnGrid(W4A8Matrix, frozen=True):
    """DeepCompressor's form: floats that already lie on their grid, beside the grid's scales and zeros.

    `zeros` are in the unit of the last scale's input, or with `zeros_in_steps` in 4-bit steps.
    """

    scales: Named
    zeros: Named
    steps: Named | None = None
    zeros_in_steps: bool = False

    def runs(self, rows: Range, files: Files, device: torch.device) -> Iterator[Rows]:
        scales = self.scales.scales(files, device)[:, None]
        steps = self.steps.scales(files, device).view(len(scales), -1) if self.steps else scales
        zeros = self.zeros.numbers(files, device).view_as(steps)
        if self.zeros_in_steps:
            zeros = (zeros + 8 * (zeros.min() < 0)) * steps
        for ours, run in self.weight.runs(rows, files, device):
            weight = self.weight.finite(run).float()
            if not self.grouped:
                yield Rows(self._codes((weight + zeros[ours]) / scales[ours]), scales[ours, 0], zeros[ours, 0])
                continue
            whole = in_groups((weight / scales[ours]).round())
            codes = self._codes((whole + zeros[ours, :, None]) / steps[ours, :, None]).flatten(1)[:, : self.shape[1]]
            found = Rows(codes, scales[ours, 0], steps=steps[ours].round().int(), floors=-zeros[ours].round().int())
            yield _within_int8(found, self.zeros.name)

    def _codes(self, levels: Tensor) -> Tensor:
        codes = levels.round()
        if codes.min() < 0 or codes.max() > 15 or (levels - codes).abs().max() > 0.4:
            raise ModelError(f"the tensor {self.weight.name} does not lie on the 4-bit grid of {self.scales.name}")
        return codes.to(torch.uint8)


def likely_run(matrix: Packed, runs: Sequence[int]) -> int | None:
    """The order of a grouped matrix's tables, or None if the first rows do not show it.

    A group's weights average nearly zero, but not when they are read with another channel's step and floor.
    """
    files, cpu, rows = Files(), torch.device("cpu"), Range(0, min(matrix.shape[0], _SAMPLE_ROWS))
    means = in_groups(matrix.codes(rows, files, cpu)).float().mean(2)
    drift = {}
    for run in runs:
        steps, floors = replace(matrix, run=run).tables(rows, files, cpu)
        drift[run] = ((means * steps + floors + 128) % 256 - 128).square().mean().item()
    best, second = sorted(runs, key=drift.__getitem__)[:2]
    return best if _CLEAR_LEAD * drift[best] < drift[second] else None


def _within_int8(rows: Rows, name: str) -> Rows:
    """The same weights, with each group's lowest code at 0, so that no sum relies on wrapping round modulo 256."""
    assert rows.steps is not None and rows.floors is not None
    lowest, highest = in_groups(rows.codes).aminmax(dim=2)
    floors = (lowest * rows.steps + rows.floors + 128) % 256 - 128
    if ((highest - lowest) * rows.steps + floors).max() > 127 or rows.steps.max() > 255:
        raise ModelError(f"the tensor {name} makes a group of weights overflow int8; is w4a8_layout right?")
    codes = rows.codes - lowest.repeat_interleave(GROUP, 1)[:, : rows.codes.shape[1]]
    return dataclasses.replace(rows, codes=codes, floors=floors)


AnyW4A8Matrix = OnGrid | Packed | Unrounded
