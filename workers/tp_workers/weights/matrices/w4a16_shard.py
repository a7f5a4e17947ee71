"""One rank's part of some 4-bit matrices, in the layout of `W4A16Gemm`.

The kernels want groups of equal size, side by side. Act-order scatters a checkpoint's groups, and a rank's columns may
hold only part of one. So the columns are sorted by group, and each group is cut or padded into stored groups.
"""

from __future__ import annotations

import msgspec
import torch
from torch import Tensor
from torch.nn import functional

from tp_plugins.contract import TensorSpec
from tp_plugins.errors import ModelError
from tp_plugins.w4a16_gemm.packing import GROUP_SIZES, pack, pack_groups
from tp_workers.weights.matrices.w4a16 import AnyW4A16Matrix
from tp_workers.weights.sources import Files, Range

Parts = tuple[tuple[AnyW4A16Matrix, Range], ...]


class W4A16Shard(msgspec.Struct, frozen=True):
    """Some `columns` of rows of matrices, one below the other."""

    parts: Parts
    columns: Range
    group_size: int  # as stored
    depth: int  # the stored columns, padding included
    reordered: bool  # whether they differ from the input's

    @classmethod
    def plan(cls, parts: Parts, columns: Range) -> W4A16Shard:
        """The largest group size that leaves the columns as they are, or else the one that takes the least memory."""
        groups = _common_groups(parts, columns, Files())
        counts = groups.bincount()
        depths = {size: int(_padded(counts, size).sum()) for size in GROUP_SIZES}
        if (groups.diff() >= 0).all() and (exact := [size for size in depths if depths[size] == len(columns)]):
            return cls(parts, columns, max(exact), len(columns), reordered=False)
        size = min(depths, key=lambda size: depths[size] // 2 + 4 * depths[size] // size)
        return cls(parts, columns, size, depths[size], reordered=True)

    def specs(self) -> dict[str, TensorSpec]:
        width = sum(len(rows) for _, rows in self.parts)
        shapes = {"qweight": (width, self.depth // 8), "groups": (width, self.depth // self.group_size)}
        order = {"order": TensorSpec((self.depth,), torch.int32)} if self.reordered else {}
        return {role: TensorSpec(shape, torch.int32) for role, shape in shapes.items()} | order

    def load(self, files: Files, device: torch.device) -> dict[str, Tensor]:
        made, done = {role: spec.empty(device) for role, spec in self.specs().items()}, 0
        order = self._order(_common_groups(self.parts, self.columns, files)).to(device)
        if self.reordered:
            made["order"].copy_(order)
        firsts = self.columns.start + order[:: self.group_size]  # of each stored group, which is never padding
        for matrix, rows in self.parts:
            stored_groups = matrix.column_groups(files).to(device)[firsts]
            for run in matrix.runs(rows, files, device):
                ours, done = slice(done, done + len(run.codes)), done + len(run.codes)
                codes = run.codes[:, self.columns.slice]
                made["qweight"][ours] = pack(functional.pad(codes, (0, 1))[:, order] if self.reordered else codes)
                made["groups"][ours] = pack_groups(run.scales, run.zeros)[:, stored_groups]
        return made

    def _order(self, groups: Tensor) -> Tensor:
        """The column at each stored place, or one past the last for padding."""
        counts, (ranked, columns) = groups.bincount(), groups.sort(stable=True)
        padding = _padded(counts, self.group_size) - counts
        order = torch.full((self.depth,), len(groups))
        order[torch.arange(len(groups)) + (padding.cumsum(0) - padding)[ranked]] = columns
        return order


def _common_groups(parts: Parts, columns: Range, files: Files) -> Tensor:
    """Numbers that two columns share if they share a group in every matrix."""
    common, *others = (matrix.column_groups(files)[columns.slice] for matrix, _ in parts)
    for groups in others:
        if not groups.equal(common):
            most = len(common.unique()) + len(groups.unique())  # if they only cut one order in other places
            found, common = (common * (groups.max() + 1) + groups).unique(return_inverse=True)
            if len(found) > most:
                names = ", ".join(dict.fromkeys(matrix.weight.name for matrix, _ in parts))
                raise ModelError(
                    f"layers that read one input must share one act-order, but the g_idx of {names} differ"
                )
    return common


def _padded(counts: Tensor, size: int) -> Tensor:
    return counts + -counts % size
