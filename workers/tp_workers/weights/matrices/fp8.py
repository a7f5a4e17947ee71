"""FP8 weights."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

import msgspec
import torch
from torch import Tensor

from tp_plugins.errors import ModelError
from tp_plugins.quantize import FP8, FP8_MAX, SMALLEST_MAXIMUM, to_fp8
from tp_workers.weights.matrices.reading import Named
from tp_workers.weights.sources import Files, Range

# How the input is quantised: by a scale for each token, for each 128 of its values, by `input_scale`, or not at all.
Activations = Literal["token", "group", "static", "none"]


class Fp8Matrix(msgspec.Struct, frozen=True, tag=True):
    """`weight` [N, K] is in FP8, or is quantised as it is read.

    Each of `scales` covers a `block` of rows and columns, where 0 means all; the columns are 0 or 128. Without
    `scales`, each row takes one from its largest magnitude.
    """

    weight: Named
    scales: Named | None = None
    block: tuple[int, int] = (0, 0)
    activations: Activations = "token"
    input_scale: Named | None = None

    @property
    def grouped(self) -> bool:
        return self.block[1] > 0

    @property
    def scheme(self) -> str:
        """Equal for matrices that one GEMM can hold."""
        return f"FP8 by {'block' if self.grouped else 'row'} with activation scales {self.activations!r}"

    def runs(self, rows: Range, files: Files, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """Consecutive runs of these rows: codes [n, K] and float32 scales [n, groups]."""
        width, depth = self.weight.source.shape
        block_rows, block_columns = self.block[0] or width, self.block[1] or depth
        if self.scales:
            table = self.scales.scales(files, device).view(-(-width // block_rows), -(-depth // block_columns))
        for numbers, run in self.weight.runs(rows, files, device):
            if self.scales:
                scales = table[torch.arange(numbers.start, numbers.stop, device=device) // block_rows]
            else:
                scales = run.abs().amax(1, keepdim=True).float().clamp(min=SMALLEST_MAXIMUM) / FP8_MAX
            if run.dtype != FP8:
                each = scales.repeat_interleave(block_columns, 1)[:, :depth] if self.grouped else scales
                run = to_fp8(self.weight.finite(run).float() / each)
            elif (run.view(torch.uint8) & 0x7F).max() == 0x7F:
                raise ModelError(f"the tensor {self.weight.name} holds NaN")
            yield run, scales
