"""A rank's adapters: one buffer each on the device or in host memory, and the slots that point to them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import torch
from torch import Tensor

from tp_plugins.adapter_table import USUAL_RANK, AdapterTable
from tp_plugins.errors import TpRuntimeError
from tp_plugins.tensors import dtype_of
from tp_workers.adapters import sample
from tp_workers.adapters.base import Base, inverse_norms
from tp_workers.adapters.host import HostTier
from tp_workers.adapters.layout import Layout, Packed
from tp_workers.adapters.reading import Reader, Schedule
from tp_workers.protocol.adapter_messages import (
    AdapterCommand,
    AdapterReply,
    Commit,
    Contents,
    Drop,
    Forget,
    Stage,
    Staged,
)
from tp_workers.protocol.messages import LoadModel
from tp_workers.weights.loaders import Context
from tp_workers.weights.sources import Files


@dataclass
class _OnDevice:
    packed: Packed
    blocks: range
    squares: Tensor | None = None  # this rank's share of DoRA's squared norms, until the commit
    adapter_slot: int = 0
    committed: torch.cuda.Event | None = None


@dataclass(frozen=True)
class _Destination:
    """Where in the pool an adapter is to go, and what may still be using that place."""

    first_block: int
    steps: torch.cuda.Event | None
    departures: dict[Future[None], range]


class AdapterStore:
    """`dispatch` belongs to the rank's loop. Bytes move on a stream and two threads of their own, while steps go on.

    Adapters lie in `pool` [blocks, bytes], among the blocks of the KV cache, wherever the driver says.
    """

    pool: Tensor

    def __init__(self, config: LoadModel, stored: Mapping[str, Tensor], context: Context) -> None:
        shard, device = config.shard, context.device
        self.table = AdapterTable(config.max_loras, len(shard.targets), config.max_lora_rank, device)
        self._shard, self._context = shard, context
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._stager = ThreadPoolExecutor(1, "adapter stager", self._enter_thread)
        self._keeper = ThreadPoolExecutor(1, "adapter keeper", self._enter_thread)  # owns the host tier
        self._reader, self._base, self._host = Reader(device), Base(shard, stored), HostTier(device)
        self._schedule = functools.lru_cache(256)(self._make_schedule)
        self._on_device: dict[int, _OnDevice] = {}
        self._kept: dict[int, Layout] = {}
        self._departures: dict[Future[None], range] = {}  # the blocks that are being copied to host memory

    def warm_up(self) -> None:
        """Load and drop an adapter, so that the first tenant waits neither for CUDA's libraries nor for W's norms."""
        contents = sample.sample_contents(self._shard, USUAL_RANK).encode()
        self.pool = torch.empty(1, self._schedule(contents).layout.size, dtype=torch.uint8, device=self._context.device)
        self._stager.submit(self._read, Stage(-1, sample.PATH, contents, 0), self._destination(0), Files()).result()
        self._commit(self._on_device.pop(-1), 1)
        self.table.assign(1, {})
        del self.pool

    def wait_until_vacated(self, blocks: Iterable[int]) -> None:
        """Call before the KV cache writes to blocks, since an evicted adapter may still be on its way out of them."""
        if self._departures:
            self._departures = {copy: run for copy, run in self._departures.items() if not copy.done()}
            _wait_for_departures(self._departures, set(blocks))

    def dispatch(self, command: AdapterCommand, reply: Callable[[AdapterReply], None]) -> None:
        match command:
            case Stage(version):
                destination = self._destination(command.first_block)
                if version in self._kept:
                    staging = self._keeper.submit(self._restore, version, self._kept[version], destination)
                else:
                    staging = self._stager.submit(self._read, command, destination, self._context.files)
                staging.add_done_callback(lambda done: reply(Staged(version, _failure(done))))
            case Commit(version, adapter_slot):
                self._commit(self._on_device[version], adapter_slot)
            case Drop(version, keep) if version in self._on_device:
                adapter = self._on_device.pop(version)
                if adapter.adapter_slot:
                    self.table.assign(adapter.adapter_slot, {})
                if keep:
                    self._kept[version] = adapter.packed.layout
                    self._departures[self._keeper.submit(self._keep, version, adapter)] = adapter.blocks
            case Forget(version):
                del self._kept[version]
                self._keeper.submit(self._host.forget, version)

    def release_pool(self) -> None:
        """Call when every adapter has been dropped. It waits for those on their way to host memory."""
        wait(self._departures)
        self._departures = {}
        del self.pool

    def close(self) -> None:
        """Its threads refer to it, and so to the weights and the KV cache, for as long as they run."""
        self._stager.shutdown()
        self._keeper.shutdown()

    def _enter_thread(self) -> None:
        if self._stream:
            torch.cuda.set_device(self._context.device)
            torch.cuda.set_stream(self._stream)

    def _make_schedule(self, contents: bytes) -> Schedule:
        layout = Layout(Contents.decode(contents), self._shard.targets, dtype_of(self._shard.dtype))
        return Schedule(layout, self._context.device)

    def _destination(self, first_block: int) -> _Destination:
        steps = torch.cuda.current_stream().record_event() if self._stream else None
        return _Destination(first_block, steps, dict(self._departures))

    def _claim(self, destination: _Destination, size: int) -> tuple[Tensor, range]:
        """The adapter's buffer and its blocks. What this thread's stream does from now on may write there."""
        blocks = range(destination.first_block, destination.first_block + -(-size // self.pool.shape[1]))
        _wait_for_departures(destination.departures, set(blocks))
        if destination.steps:
            destination.steps.wait()
        return self.pool[blocks.start : blocks.stop].view(-1)[:size], blocks

    def _read(self, command: Stage, destination: _Destination, files: Files) -> None:
        schedule = self._schedule(command.contents)
        buffer, blocks = self._claim(destination, schedule.layout.size)
        packed = self._reader.read(schedule, files, command.path, buffer)
        self._base.turn_biases_into_shifts(packed)
        squares = self._base.squares(packed)
        self._arrive(command.version, _OnDevice(packed, blocks, squares if len(squares) else None))

    def _restore(self, version: int, layout: Layout, destination: _Destination) -> None:
        buffer, blocks = self._claim(destination, layout.size)
        self._host.get(version, buffer)
        self._arrive(version, _OnDevice(Packed(layout, buffer), blocks))

    def _arrive(self, version: int, adapter: _OnDevice) -> None:
        if self._stream:
            self._stream.synchronize()
        self._on_device[version] = adapter

    def _keep(self, version: int, adapter: _OnDevice) -> None:
        """A failure here shows when the adapter is next staged, and the driver then falls back on its file."""
        if adapter.committed:
            adapter.committed.synchronize()
        try:
            self._host.put(version, adapter.packed.buffer)
        finally:
            if self._stream:
                self._stream.synchronize()

    def _commit(self, adapter: _OnDevice, adapter_slot: int) -> None:
        layout, buffer, squares = adapter.packed.layout, adapter.packed.buffer, adapter.squares
        if squares is not None:
            if layout.summed_magnitudes:
                (group,) = {family.target.summed_over for family in layout.families} - {()}
                self._context.communicators[group].all_reduce(squares[: layout.summed_magnitudes])
            layout.magnitudes(buffer).mul_(inverse_norms(squares))
        self.table.install(adapter_slot, adapter.packed, layout.entries(buffer.data_ptr()))
        adapter.adapter_slot, adapter.squares = adapter_slot, None
        if self._stream:
            stream = torch.cuda.current_stream()
            if squares is not None:
                squares.record_stream(stream)
            adapter.committed = stream.record_event()


def _wait_for_departures(departures: Mapping[Future[None], range], blocks: set[int]) -> None:
    wait([copy for copy, run in departures.items() if not blocks.isdisjoint(run)])


def _failure(done: Future[None]) -> str:
    error = done.exception()
    return "" if error is None else str(error) if isinstance(error, TpRuntimeError) else repr(error)
