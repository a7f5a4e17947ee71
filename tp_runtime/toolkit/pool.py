"""The driver's account of the adapter tensors on the ranks. Addresses differ by rank, so a pointer is a handle."""

from __future__ import annotations

import secrets
from dataclasses import dataclass
from typing import Literal

from tp_plugins.errors import AdapterError
from tp_workers.distributed import Group
from tp_workers.protocol.toolkit_messages import Entry
from tp_workers.weights.sources import Range

Kind = Literal["A", "B", "DoRA scale"]


@dataclass(frozen=True)
class LoraWeights:
    """An adapter on one module. `pointers` are those of A, B and the DoRA scale, which is 0 for plain LoRA."""

    rank: int
    pointers: tuple[int, int, int]


@dataclass(frozen=True)
class Module:
    """Where an adapter's tensors must lie for one module: each member's inputs and outputs."""

    group: Group
    dtype: str
    columns: tuple[Range, ...]
    rows: tuple[Range, ...]
    max_rank: int

    def layout(self, kind: Kind) -> str:
        """Equal for two modules exactly when one can use the other's tensor of this kind."""
        ranges = self.columns if kind == "A" else self.rows
        parts = ", ".join(
            f"{part.start}:{part.stop} on rank {rank}" for rank, part in zip(self.group, ranges, strict=True)
        )
        return f"{'float32' if kind == 'DoRA scale' else self.dtype} {'inputs' if kind == 'A' else 'outputs'} {parts}"


@dataclass(frozen=True)
class Allocation:
    kind: Kind
    layout: str
    rank: int = 0
    stacked: int = 1


class Pool:
    def __init__(self) -> None:
        self.allocations: dict[int, Allocation] = {}

    @staticmethod
    def new_pointer() -> int:
        """Random, so that a freed pointer, another session's, or one with an offset added is never a valid one."""
        return 1 << 62 | secrets.randbits(58) << 4

    def entry(self, module: Module, rank: int, pointers: list[int], index: int, where: str) -> Entry:
        """A request's checked entry. With rank 0, A and B are not read."""
        a, b, gain = (*pointers, 0)[:3]
        if gain:
            self._find(gain, "DoRA scale", module, where)
        if not rank:
            return Entry(gain=gain)
        if not 0 < rank <= module.max_rank:
            raise AdapterError(f"{where} has rank {rank}, outside 0 to the layer's max_lora_rank={module.max_rank}")
        for found in (self._find(a, "A", module, where), self._find(b, "B", module, where)):
            if found.rank != rank:
                raise AdapterError(f"{where} has rank {rank}, but its {found.kind} was loaded with rank {found.rank}")
            if index >= found.stacked:
                raise AdapterError(f"weight_index is {index}, but the {found.kind} of {where} stacks {found.stacked}")
        return Entry(a, b, gain, index)

    def _find(self, pointer: int, kind: Kind, module: Module, where: str) -> Allocation:
        found = self.allocations.get(pointer)
        if found is None:
            raise AdapterError(f"the {kind} pointer of {where} is {pointer:#x}, which this session's pool does not own")
        if found.kind != kind:
            raise AdapterError(f"the {kind} pointer of {where} points to a tensor that was loaded as {found.kind}")
        if found.layout != (needed := module.layout(kind)):
            raise AdapterError(f"the {kind} of {where} was loaded for {found.layout}, but this layer has {needed}")
        return found
