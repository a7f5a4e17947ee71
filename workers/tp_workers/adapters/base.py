"""What an adapter takes from the model's own weights when it loads: DoRA's norms, and the biases that it replaces."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn import functional

from tp_plugins.adapter_table import ModuleWeights
from tp_plugins.contract import BaseGemm
from tp_plugins.moe import FusedMoe
from tp_workers.adapters.layout import Family, Packed
from tp_workers.ir.graph import AdapterTarget, Shard
from tp_workers.weights.loaders import Stacked

_DENSE_VALUES = 1 << 26  # of a weight at a time
_EXPERT_VALUES = 1 << 23  # of experts' weights at a time, or one expert
NORM_ROWS = 4096  # of a weight at a time, where B A is formed


def dense_parts(target: AdapterTarget, stored: Mapping[str, Tensor], step: int) -> Iterator[tuple[slice, Tensor]]:
    """The weight that a target's GEMM really uses, `step` rows at a time, each with its place in the target."""
    assert isinstance(target.gemm, BaseGemm)
    inputs = {role: stored[value] for role, value in target.weights.items()}
    for start in range(0, len(target.rows), step):
        stop = min(start + step, len(target.rows))
        yield slice(start, stop), target.gemm.dense_rows(inputs, target.first_row + start, target.first_row + stop)


def merged_squares(blocks: Iterable[Tensor], left: Tensor, right: Tensor, dim: int) -> Tensor:
    """The sums of squares of W + left @ right along `dim`, in float32. `blocks` are W's rows, a run at a time."""
    sums, start = [], 0
    for rows in blocks:
        sums.append(torch.addmm(rows.float(), left[start : start + len(rows)], right).square().sum(dim))
        start += len(rows)
    return torch.cat(sums) if dim else torch.stack(sums).sum(0)


def inverse_norms(squares: Tensor) -> Tensor:
    """A row of zeros gives zero whatever its gain, so it must not give NaN."""
    return squares.rsqrt().nan_to_num_(nan=0, posinf=0)


def bias_places(shard: Shard) -> dict[int, tuple[str, slice]]:
    """For each module that has a bias, the stored value that holds it and its part of that."""
    places = {}
    for first, target in enumerate(shard.targets):
        if isinstance(loader := shard.weights.get(f"{target.name}.bias"), Stacked):
            start = 0
            for number, part in enumerate(loader.parts, first):  # fused layers share one
                places[number] = f"{target.name}.bias:{loader.role}", slice(start, start + part.shape[0])
                start += part.shape[0]
    return places


class Base:
    def __init__(self, shard: Shard, stored: Mapping[str, Tensor]) -> None:
        self._targets, self._stored, self._biases = shard.targets, stored, bias_places(shard)
        self._norms: dict[int, Tensor] = {}  # of each module's rows, which no adapter changes

    def turn_biases_into_shifts(self, packed: Packed) -> None:
        """Layers go on adding their own bias, so a saved one becomes the difference."""
        for family in packed.layout.families:
            views = {role: one.view(packed.buffer) for role, one in family.stacks.items() if role.endswith("bias")}
            if "lora_bias" in views:
                views["lora_bias"] *= family.sources.scale
            if "bias" in views:
                places = [self._biases[number] for number in family.modules]
                views["bias"] -= torch.stack([self._stored[value][part] for value, part in places])
                views["bias"] += views.get("lora_bias", 0)

    def squares(self, packed: Packed) -> Tensor:
        """For each of the layout's magnitudes, the sum of squares of its row of W + s B A over this rank's columns."""
        squares = torch.zeros_like(packed.layout.magnitudes(packed.buffer))
        for family in packed.layout.families:
            if stack := family.stacks.get("magnitude"):
                if family.target.kind == "embedding" or family.target is self._targets[-1]:
                    stack.view(squares)[0] = self._vocabulary_squares(family.target, packed[family.modules[0]])
                elif family.target.experts:
                    for number, sums in zip(family.modules, stack.view(squares), strict=True):
                        sums.copy_(self._expert_squares(self._targets[number], packed[number]))
                else:
                    stack.view(squares).copy_(self._linear_squares(family, packed.buffer))
        return squares

    def _linear_squares(self, family: Family, buffer: Tensor) -> Tensor:
        """|W_n|^2 + s B_n . (2 W A^T + s B A A^T)_n, which reads W once and never forms B A."""
        a, b = (family.stacks[role].view(buffer) for role in ("a", "b"))
        products = torch.empty(b.shape, dtype=torch.float32, device=b.device)
        for number, factor, product in zip(family.modules, a.mT, products, strict=True):
            target, step = self._targets[number], max(1, _DENSE_VALUES // a.shape[2])
            if number not in self._norms:
                parts = (rows for _, rows in dense_parts(target, self._stored, step))
                self._norms[number] = torch.cat([vector_norm(rows, dim=1, dtype=torch.float32) for rows in parts])
            if order := target.weights.get("order"):  # reordering A is far less work than restoring W's columns
                factor = functional.pad(factor, (0, 0, 0, 1))[self._stored[order]]
                target = replace(target, weights={role: one for role, one in target.weights.items() if one != order})
            for part, rows in dense_parts(target, self._stored, step):
                _multiply(rows, factor, product if len(rows) == len(product) else product[part])
        a, b = a.float(), b.float() * family.sources.scale
        added = torch.baddbmm(products, b, a @ a.mT, beta=2).mul_(b).sum(2)
        return added + torch.stack([self._norms[number] for number in family.modules]).square()

    def _expert_squares(self, target: AdapterTarget, weights: ModuleWeights) -> Tensor:
        assert isinstance(target.gemm, FusedMoe) and weights.a is not None and weights.b is not None
        inputs, sums = {role: self._stored[value] for role, value in target.weights.items()}, []
        step = max(1, _EXPERT_VALUES // (len(target.rows) * weights.a.shape[2]))
        for experts in (slice(first, first + step) for first in range(0, target.experts, step)):
            dense = target.gemm.dense(inputs, "down" if target.columns else "gate_up", experts)
            dense = dense[:, target.first_row : target.first_row + len(target.rows)].float()
            merged = torch.baddbmm(dense, weights.b[experts].float(), weights.a[experts].float(), alpha=weights.scale)
            sums.append(merged.square_().sum(2))
        return torch.cat(sums)

    def _vocabulary_squares(self, target: AdapterTarget, weights: ModuleWeights) -> Tensor:
        """An adapter may replace the weight here, so the sum is formed. An embedding's norm runs over the ids."""
        assert weights.a is not None and weights.b is not None
        a, b = weights.a.float(), weights.b.float() * weights.scale
        by_id, by_channel = (a.T, b.T) if target.kind == "embedding" else (b, a)
        whole = self._stored[target.weights["weight"]] if weights.weight is None else weights.weight
        blocks = whole[: len(by_id)].split(NORM_ROWS)
        return merged_squares(blocks, by_id, by_channel, dim=0 if target.kind == "embedding" else 1)


def _multiply(left: Tensor, right: Tensor, out: Tensor) -> None:
    """A GEMM summed and stored in float32. A GPU does that without a wide copy of the weight."""
    if left.is_cuda and left.dtype == right.dtype != torch.float32:
        torch.mm(left, right, out_dtype=torch.float32, out=out)
    else:
        torch.mm(left.float(), right.float(), out=out)
