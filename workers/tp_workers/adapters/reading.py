"""Fills an adapter's buffer from its file: a few large reads, one copy to the device, and a gather for each stack."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from tp_plugins.errors import AdapterError
from tp_plugins.tensors import bytes_of, dtype_of, name_of
from tp_workers.adapters.layout import Layout, Packed, Stack
from tp_workers.protocol.adapter_messages import ABSENT
from tp_workers.weights.sources import Files

ROUND_BYTES = 128 << 20  # of the file at a time, which bounds the memory in transit
_READ_BYTES = 4 << 20
_GAP_BYTES = 256 << 10  # cheaper to read than to skip
_THREADS = 8  # one thread copies from the page cache at a fraction of the bus's speed


class _Block(NamedTuple):
    """Some rows of a stack's tensors, as the file holds them."""

    stack: int  # its index in `Schedule.stacks`
    first_row: int
    rows: int
    strides: tuple[int, int]
    dtype: torch.dtype


@dataclass
class _Round:
    runs: list[list[int]] = field(default_factory=list)  # the offset in the file, that in the round, and the length
    members: dict[_Block, list[tuple[int, int, int]]] = field(default_factory=lambda: defaultdict(list))
    size: int = 0

    def place(self, start: int, stop: int, itemsize: int) -> int | None:
        """The offset in the round of these bytes of the file, if they fit."""
        if self.size + _GAP_BYTES + stop - start > ROUND_BYTES and self.runs:
            return None
        first, at, length = self.runs[-1] if self.runs else (0, 0, 0)
        if not self.runs or start - first - length > _GAP_BYTES or (start - first) % itemsize:
            first, at, length = start, self.size, 0
            self.runs.append([first, at, length])
        length = self.runs[-1][2] = max(length, stop - first)
        self.size = -(-(at + length) // 16) * 16
        return at + start - first


class Schedule:
    """The reads and gathers that fill a layout."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout = layout
        self.stacks: list[Stack] = []
        self.rounds = [_Round()]
        for start, stop, block, member, expert in sorted(self._pieces(), key=lambda piece: piece[0]):
            while (offset := self.rounds[-1].place(start, stop, block.dtype.itemsize)) is None:
                self.rounds.append(_Round())
            self.rounds[-1].members[block].append((member, expert, offset // block.dtype.itemsize))
        self.gathers = [_gathers(one, device) for one in self.rounds]

    def _pieces(self) -> Iterator[tuple[int, int, _Block, int, int]]:
        modules, seen = self.layout.contents.modules, set()
        for family in self.layout.families:
            for role in family.sources.tensors:
                if (stack := family.stacks.get(role)) is None or id(stack) in seen:
                    continue
                seen.add(id(stack))
                self.stacks.append(stack)
                for member, number in enumerate(family.modules):
                    stored = modules[number].tensors[role]
                    dtype, (width, gap) = dtype_of(stored.dtype), stored.strides or (stored.shape[-1], 1)
                    step = max(1, ROUND_BYTES // 4 // (width * dtype.itemsize))
                    for row in range(stack.rows.start, stack.rows.stop, step):
                        rows = min(step, stack.rows.stop - row)
                        start = stored.offset + (row * width + stack.columns.start * gap) * dtype.itemsize
                        stop = start + ((rows - 1) * width + (len(stack.columns) - 1) * gap + 1) * dtype.itemsize
                        block = _Block(len(self.stacks) - 1, row - stack.rows.start, rows, (width, gap), dtype)
                        for expert, distance in enumerate(stored.experts or (0,)):
                            if distance != ABSENT:
                                yield start + distance, stop + distance, block, member, expert


def _gathers(one: _Round, device: torch.device) -> list[tuple[_Block, Tensor, Tensor, Tensor]]:
    """Each block with the members and experts that it fills, and their offsets."""
    places = [place for members in one.members.values() for place in members]
    table = torch.tensor(places, dtype=torch.int64).view(-1, 3).T.contiguous().to(device)
    parts = table.split([len(members) for members in one.members.values()], dim=1) if places else ()
    return [(block, part[0], part[1], part[2]) for block, part in zip(one.members, parts, strict=True)]


class Reader:
    """Used by one thread, whose current stream it waits for."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._threads = ThreadPoolExecutor(_THREADS, "adapter reader")
        self._transit = torch.empty(ROUND_BYTES, dtype=torch.uint8, pin_memory=device.type == "cuda")

    def read(self, schedule: Schedule, files: Files, path: str, buffer: Tensor) -> Packed:
        layout = schedule.layout
        buffer.zero_()
        for one, gathers in zip(schedule.rounds, schedule.gathers, strict=True):
            raw = self._fetch(one, files, path)
            for block, members, experts, offsets in gathers:
                stack, values = schedule.stacks[block.stack], raw.view(block.dtype)
                columns, (width, gap) = len(stack.columns), block.strides
                starts = len(values) - (block.rows - 1) * width - (columns - 1) * gap
                windows = values.as_strided((starts, block.rows, columns), (1, width, gap))
                rows = slice(block.first_row, block.first_row + block.rows)
                stack.matrices(buffer)[:, :, rows, :columns][members, experts] = windows[offsets].to(stack.dtype)
        _check_finite(layout, buffer)
        _map_tokens(layout, buffer)
        return Packed(layout, buffer)

    def _fetch(self, one: _Round, files: Files, path: str) -> Tensor:
        memory = bytes_of(self._transit)
        reads = [
            self._threads.submit(
                files.read_into, path, start + done, memory[at + done : at + min(done + _READ_BYTES, length)]
            )
            for start, at, length in one.runs
            for done in range(0, length, _READ_BYTES)
        ]
        wait(reads)  # for all of them, so that none writes here after another has failed
        for read in reads:
            read.result()
        return self._transit[: one.size].to(self._device)


def _check_finite(layout: Layout, buffer: Tensor) -> None:
    bounds = [bound.float() for part in layout.floats(buffer) for bound in part.aminmax()]
    if not bounds or torch.stack(bounds).isfinite().all():
        return
    for number, (family, index) in layout.places.items():
        for role, stack in family.stacks.items():
            if not stack.view(buffer)[index].isfinite().all():
                name = layout.targets[number].name
                raise AdapterError(f"the tensor {role!r} of {name} holds NaN or infinity in {name_of(stack.dtype)}")


def _map_tokens(layout: Layout, buffer: Tensor) -> None:
    for family in layout.families:
        if stack := family.stacks.get("token_map"):
            first, last = stack.columns.start, stack.columns.stop - 1
            ours = {
                token - first: row for row, token in enumerate(family.sources.token_ids, 1) if first <= token <= last
            }
            places = torch.tensor(list(ours), dtype=torch.int64, device=buffer.device)
            stack.view(buffer)[0, places] = torch.tensor(list(ours.values()), dtype=torch.int32, device=buffer.device)
