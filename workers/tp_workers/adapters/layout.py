"""Where each part of an adapter lies in the one buffer that a rank holds for it.

Modules that differ only in their layer form a family, whose tensors are stacked. Loading then costs a few operations
for each family, and none for each module.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tp_plugins import adapter_table
from tp_plugins.adapter_table import RANK_ALIGNMENT, ModuleWeights
from tp_workers.ir.graph import AdapterTarget
from tp_workers.protocol.adapter_messages import Contents, ModuleSources
from tp_workers.weights.sources import Range

_ALIGNMENT = 16
_FLOAT32_ROLES = ("magnitude", "gain", "bias", "lora_bias")
_ATTRIBUTES = {"magnitude": "gain", "lora_bias": "shift", "bias": "shift"}  # of ModuleWeights, where the names differ
_SUMMED, _LOCAL, _FLOAT32, _MODEL, _INT32 = range(5)  # the buffer's regions; the first two hold magnitudes


@dataclass
class Stack:
    """One role of a family: `rows` and `columns` of each module's tensor, padded with zeros to `shape`."""

    rows: Range  # a vector is one row
    columns: Range
    shape: tuple[int, ...]
    dtype: torch.dtype
    count: int
    experts: int = 0  # in a module, back to back
    offset: int = 0

    @property
    def stride(self) -> int:
        """Bytes from one module to the next."""
        return -(-max(self.experts, 1) * math.prod(self.shape) * self.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT

    def view(self, buffer: Tensor) -> Tensor:
        """[count, *shape], or [count, experts, *shape]"""
        return self._as((self.experts, *self.shape) if self.experts else self.shape, buffer)

    def matrices(self, buffer: Tensor) -> Tensor:
        """[count, experts or 1, rows, columns]"""
        return self._as((max(self.experts, 1), math.prod(self.shape[:-1]), self.shape[-1]), buffer)

    def _as(self, shape: tuple[int, ...], buffer: Tensor) -> Tensor:
        size = self.dtype.itemsize
        strides = (self.stride // size, *(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))
        return buffer.view(self.dtype).as_strided(
            (self.count, *shape), strides, (buffer.storage_offset() + self.offset) // size
        )


@dataclass
class Family:
    target: AdapterTarget  # of the first module
    sources: ModuleSources  # likewise
    modules: list[int] = field(default_factory=list)
    stacks: dict[str, Stack] = field(default_factory=dict)

    def pointed_to(self) -> dict[str, Stack]:
        """By attribute of `ModuleWeights`. A saved bias takes in the LoRA bias."""
        unused = "lora_bias" if "bias" in self.stacks else None
        return {_ATTRIBUTES.get(role, role): stack for role, stack in self.stacks.items() if role != unused}


class Layout:
    def __init__(self, contents: Contents, targets: Sequence[AdapterTarget], dtype: torch.dtype) -> None:
        self.contents, self.targets, self.dtype = contents, targets, dtype
        families: dict[object, Family] = {}
        # Modules whose siblings have equal shapes are split alike, so every rank forms the same families.
        siblings: dict[str, tuple[tuple[int, ...], ...]] = defaultdict(tuple)
        for target in targets:
            siblings[target.name.rpartition(".")[0]] += (target.shape,)
        for number, sources in sorted(contents.modules.items()):
            target, shapes = targets[number], tuple((role, one.shape) for role, one in sources.tensors.items())
            parent, _, name = target.name.rpartition(".")
            key = name, target.experts, siblings[parent], target.rows, target.columns, shapes, sources.scale
            (families.get(key) or families.setdefault(key, Family(target, sources))).modules.append(number)
        self.families = list(families.values())
        self.places = {number: (one, index) for one in self.families for index, number in enumerate(one.modules)}
        for family in self.families:
            family.stacks = dict(self._stacks(family))
        self._share_tied_weight()
        self._share_fused_factor()
        self._ends = self._place()
        self.size = self._ends[_INT32]

    @property
    def summed_magnitudes(self) -> int:
        """How many of `magnitudes` have a norm that spans the ranks. They come first, in the same order on each."""
        return self._ends[_SUMMED] // 4

    def magnitudes(self, buffer: Tensor) -> Tensor:
        return buffer[: self._ends[_LOCAL]].view(torch.float32)

    def floats(self, buffer: Tensor) -> list[Tensor]:
        wide, narrow = buffer[: self._ends[_FLOAT32]], buffer[self._ends[_FLOAT32] : self._ends[_MODEL]]
        return [part.view(dtype) for part, dtype in ((wide, torch.float32), (narrow, self.dtype)) if len(part)]

    def entries(self, address: int) -> NDArray[np.int64]:
        """A slot of the adapter table, for a buffer at this address."""
        entries, is_address = self._relative_entries
        return entries + address * is_address

    @functools.cached_property
    def _relative_entries(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        entries, is_address = np.zeros((2, len(self.targets), adapter_table.FIELDS), np.int64)
        for family in self.families:
            for name, stack in family.pointed_to().items():
                at = family.modules, adapter_table.ADDRESSES[name]
                entries[at], is_address[at] = stack.offset + stack.stride * np.arange(stack.count), 1
            rank, depth = family.stacks["a"].shape if "a" in family.stacks else (0, 0)
            entries[family.modules, adapter_table.RANK] = rank
            entries[family.modules, adapter_table.SCALE] = adapter_table.scale_field(family.sources.scale, depth)
        return entries, is_address

    def _stacks(self, family: Family) -> Iterator[tuple[str, Stack]]:
        target, tensors, count = family.target, family.sources.tensors, len(family.modules)
        rows, columns = target.rows, target.columns or Range(0, target.shape[-1])
        if (target.kind == "embedding" or target is self.targets[-1]) and rows.stop == target.shape[0]:
            rows = Range(rows.start, self.contents.vocabulary)  # the last rank takes the ids that an adapter adds
        # An embedding is a row layer whose input is one-hot and whose weight is stored transposed.
        outputs, inputs = (columns, rows) if target.kind == "embedding" else (rows, columns)
        for role, stored in tensors.items():
            dtype = torch.float32 if role in _FLOAT32_ROLES else self.dtype
            if role in ("a", "b"):
                rank = Range(0, tensors["a"].shape[0])
                padded = -(-len(rank) // RANK_ALIGNMENT) * RANK_ALIGNMENT
                if role == "a":
                    yield role, Stack(rank, inputs, (padded, len(inputs)), dtype, count, target.experts)
                else:
                    yield role, Stack(outputs, rank, (len(outputs), padded), dtype, count, target.experts)
            elif role == "token_rows":
                yield role, Stack(Range(0, stored.shape[0]), columns, stored.shape, dtype, count)
                yield "token_map", Stack(Range(0, 1), rows, (len(rows),), torch.int32, count)
            elif len(stored.shape) == 2:
                yield role, Stack(rows, columns, (len(rows), len(columns)), dtype, count)
            elif role not in ("bias", "lora_bias") or columns.start == 0:  # a row layer adds a bias on one rank
                yield role, Stack(Range(0, 1), outputs, (len(outputs),), dtype, count, target.experts)

    def _share_tied_weight(self) -> None:
        first: dict[object, Stack] = {}
        for family in self.families:
            if "weight" in family.stacks and family.target.kind != "norm":
                family.stacks["weight"] = first.setdefault(family.sources.tensors["weight"], family.stacks["weight"])

    def _share_fused_factor(self) -> None:
        """The experts' gate and up have one A, if they were adapted as one parameter."""
        first: dict[object, Stack] = {}
        for family in self.families:
            if family.target.experts:
                stored = tuple(self.contents.modules[number].tensors["a"] for number in family.modules)
                family.stacks["a"] = first.setdefault(stored, family.stacks["a"])

    def _place(self) -> list[int]:
        """Give each stack its offset, and return where each region ends."""
        regions: list[dict[int, Stack]] = [{} for _ in range(_INT32 + 1)]
        for family in self.families:
            for role, stack in family.stacks.items():
                if role == "magnitude":
                    region = _SUMMED if family.target.summed_over else _LOCAL
                else:
                    region = _INT32 if role == "token_map" else _FLOAT32 if role in _FLOAT32_ROLES else _MODEL
                regions[region][id(stack)] = stack
        ends, offset = [], 0
        for stacks in regions:
            for stack in stacks.values():
                stack.offset, offset = offset, offset + stack.count * stack.stride
            ends.append(offset)
        return ends


class Packed(Mapping[int, ModuleWeights]):
    """An adapter's buffer, seen by module. Kernels need only addresses, so the views are made on demand."""

    def __init__(self, layout: Layout, buffer: Tensor) -> None:
        self.layout, self.buffer = layout, buffer
        self._made: dict[int, ModuleWeights] = {}

    def __getitem__(self, module: int) -> ModuleWeights:
        if module not in self._made:
            family, index = self.layout.places[module]
            views = {name: stack.view(self.buffer)[index] for name, stack in family.pointed_to().items()}
            added_ids = self.layout.contents.vocabulary - self.layout.targets[0].shape[0]
            self._made[module] = ModuleWeights(scale=family.sources.scale, added_ids=added_ids, **views)
        return self._made[module]

    def __iter__(self) -> Iterator[int]:
        return iter(self.layout.places)

    def __len__(self) -> int:
        return len(self.layout.places)
