"""A rank's adapters: their slices on the device, and the slots that point to them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tp_plugins.adapter_table import RANK_ALIGNMENT, AdapterTable, ModuleWeights
from tp_plugins.contract import MatrixProduct
from tp_workers.adapter_messages import AdapterCommand, AdapterReply, Commit, Drop, ModuleSources, Stage, Staged
from tp_workers.messages import Build
from tp_workers.network import Site
from tp_workers.recipes import Context
from tp_workers.sources import Slice, dtype_of

_NORM_ROWS = 4096  # of a weight at a time


@dataclass(frozen=True)
class _Staged:
    weights: ModuleWeights
    magnitude: Tensor | None
    squares: Tensor | None  # this rank's share of each row's squared norm


class AdapterStore:
    """`stage` runs on a thread and a stream of its own. The rest belongs to the rank's loop."""

    def __init__(self, build: Build, stored: Mapping[str, Tensor], context: Context) -> None:
        shard = build.shard
        self.table = AdapterTable(build.slots, len(shard.sites), build.max_lora_rank, context.device)
        self._stager = ThreadPoolExecutor(1, "stager")
        self._sites, self._dtype = shard.sites, dtype_of(shard.dtype)
        self._stored, self._context = stored, context
        self._stream = torch.cuda.Stream(context.device) if context.device.type == "cuda" else None
        self._staged: dict[int, dict[int, _Staged]] = {}
        self._slots: dict[int, int] = {}

    def obey(self, command: AdapterCommand, reply: Callable[[AdapterReply], None]) -> None:
        match command:
            case Stage():
                staging = self._stager.submit(self.stage, command.version, command.modules)
                staging.add_done_callback(lambda done: reply(Staged(command.version, str(done.exception() or ""))))
            case Commit():
                self.commit(command.version, command.slot)
            case Drop():
                self.drop(command.version)

    def stage(self, version: int, modules: Mapping[int, ModuleSources]) -> None:
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            staged = {number: self._read(self._sites[number], sources) for number, sources in modules.items()}
        if self._stream:
            self._stream.synchronize()
        self._staged[version] = staged

    def commit(self, version: int, slot: int) -> None:
        staged = self._staged.pop(version)
        squares = {number: module.squares for number, module in staged.items() if module.squares is not None}
        for group in sorted({self._sites[number].summed_over for number in squares} - {()}):
            parts = {number: part for number, part in squares.items() if self._sites[number].summed_over == group}
            total = self._context.communicators[group].all_reduce(torch.cat(list(parts.values())))
            squares.update(zip(parts, total.split([len(part) for part in parts.values()]), strict=True))
        weights = {number: module.weights for number, module in staged.items()}
        for number, total in squares.items():
            weights[number] = dataclasses.replace(weights[number], gain=staged[number].magnitude * total.rsqrt())
        if self._stream:
            for module in staged.values():
                for tensor in filter(
                    torch.is_tensor, (module.weights.a, module.weights.b, module.magnitude, module.squares)
                ):
                    tensor.record_stream(torch.cuda.current_stream())
        self.table.assign(slot, weights)
        self._slots[version] = slot

    def drop(self, version: int) -> None:
        self._staged.pop(version, None)
        if version in self._slots:
            self.table.assign(self._slots.pop(version), {})

    def _read(self, site: Site, sources: ModuleSources) -> _Staged:
        files, device = self._context.files, self._context.device
        a = Slice(sources.a, columns=site.columns).read(files, torch.float32, device)
        b = Slice(sources.b, site.rows).read(files, torch.float32, device)
        padding = -len(a) % RANK_ALIGNMENT
        weights = ModuleWeights(
            functional.pad(a, (0, 0, 0, padding)).to(self._dtype),
            functional.pad(b, (0, padding)).to(self._dtype),
            sources.scale,
        )
        if sources.magnitude is None:
            return _Staged(weights, None, None)
        magnitude = Slice(sources.magnitude, site.rows).read(files, torch.float32, device)
        return _Staged(weights, magnitude, self._squares(site, a, b * sources.scale))

    def _squares(self, site: Site, a: Tensor, b: Tensor) -> Tensor:
        """The sum of squares of each row of W + B A, over this rank's columns."""
        assert isinstance(site.product, MatrixProduct)
        inputs = {role: self._stored[value] for role, value in site.weights.items()}
        parts = []
        for start in range(0, len(b), _NORM_ROWS):
            stop = min(start + _NORM_ROWS, len(b))
            rows = site.product.dense_rows(inputs, site.first_row + start, site.first_row + stop)
            parts.append(torch.addmm(rows.float(), b[start:stop], a).square().sum(1))
        return torch.cat(parts)
