"""The ranks of one tensor-parallel group, from their start to their end."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from tp_plugins import errors
from tp_plugins.errors import RankError, TpRuntimeError
from tp_runtime.executor.launchers import Launcher
from tp_runtime.executor.transport import DriverChannel, Wakeup
from tp_runtime.loader.executor_config import ExecutorConfig
from tp_runtime.loader.memory_pool import MemoryPool
from tp_runtime.logger import log, progress_bar
from tp_runtime.options import Options
from tp_runtime.outputs import RankInfo
from tp_workers.protocol.channel import HEARTBEAT
from tp_workers.protocol.messages import (
    CacheInitialized,
    Command,
    Failed,
    Handshake,
    InitializeCache,
    LogMessage,
    MemoryReport,
    ModelLoaded,
    Progress,
    Reply,
    Sleep,
    Stop,
    StoreEntry,
    WakeUp,
)

_START_TIMEOUT = 900.0  # seconds without a reply from any rank
_ERROR_GRACE = 2.0  # seconds to wait, after a rank's error, in case a peer's death caused it
_DEATH_GRACE = 0.1  # seconds to wait, after a rank's death, for its own error message
T = TypeVar("T")


class Executor:
    """`first_rank` is the number by which users know the group's rank 0."""

    def __init__(self, launcher: Launcher, size: int, folder: Path, wakeup: Wakeup, first_rank: int = 0) -> None:
        self._launcher, self._size, self._wakeup, self._first_rank = launcher, size, wakeup, first_rank
        self._channel = DriverChannel(folder, launcher.host, wakeup)
        self._decoder = msgspec.msgpack.Decoder(Reply)
        self._deaths: list[tuple[int, str]] = []  # the launcher's threads append to it
        self._handshakes: dict[int, Handshake] = {}
        self._last_seen = [time.monotonic()] * size
        self._closed = False
        self.ranks: list[RankInfo] = []
        self.pool: MemoryPool

    @property
    def last_heard_from_all(self) -> float:
        return min(self._last_seen)

    def launch(self, check: Callable[[], None] = lambda: None) -> None:
        """Start the ranks and wait until they can take commands. `check` may raise to give up."""
        self._launcher.start(self._channel.endpoint, self._died, check)
        self._gather(Handshake, check)

    def start(
        self, config: ExecutorConfig, options: Options, check: Callable[[], None], max_model_len: int | None
    ) -> None:
        """Launch the ranks and wait until they can run steps."""
        self.launch(check)
        total = sum(rank.shard.weight_bytes for rank in config.ranks)
        with progress_bar("Loading", total, options.progress and not self._first_rank) as advance:
            loaded = self.collective_rpc(config.ranks, ModelLoaded, check, advance)
            pool = self.pool = MemoryPool.fit(config, options, loaded, max_model_len)
            initialize = InitializeCache(pool.num_blocks, pool.num_kv_blocks)
            replies = self.collective_rpc([initialize] * self._size, CacheInitialized, check)
        for rank, initialized in enumerate(replies):
            handshake = msgspec.structs.asdict(self._handshakes[rank])
            self.ranks.append(
                RankInfo(rank=self._first_rank + rank, **handshake, engine=config.engine, memory=initialized.memory)
            )

    def change_memory(self, command: Sleep | WakeUp, check: Callable[[], None]) -> str:
        """Names a rank that found no room, and why, if there is one."""
        reports = self.collective_rpc([command] * self._size, MemoryReport, check)
        self.ranks = [dataclasses.replace(old, memory=new.memory) for old, new in zip(self.ranks, reports, strict=True)]
        return next((f"{self._name(rank)}: {one.shortage}" for rank, one in enumerate(reports) if one.shortage), "")

    def collective_rpc(
        self,
        commands: Sequence[Command],
        kind: type[T],
        check: Callable[[], None] = lambda: None,
        advance: Callable[[float], None] | None = None,
    ) -> list[T]:
        """Send each rank its own command, and wait for one reply of this kind from each."""
        for rank, command in enumerate(commands):
            self._channel.send(rank, msgspec.msgpack.encode(command))
        return self._gather(kind, check, advance)

    def send(self, command: Command) -> None:
        if not self._closed:
            data = msgspec.msgpack.encode(command)
            for rank in range(self._size):
                self._channel.send(rank, data)

    def receive(self, timeout: float) -> Iterator[tuple[int, Reply]]:
        """Wait for a reply or the wakeup, and give what has come. A rank's failure or death is raised."""
        for rank, reply in self._replies(timeout):
            if isinstance(reply, Failed):
                raise self._first_cause({rank: reply})
            if isinstance(reply, LogMessage):
                log.warning("%s", reply.text)
            else:
                yield rank, reply
        if self._deaths:
            raise self._first_cause({})

    def unresponsive(self) -> str:
        """Names the ranks whose heartbeat has stopped or, if there is none, all of them."""
        silent = [
            rank for rank, last_seen in enumerate(self._last_seen) if time.monotonic() - last_seen > 2 * HEARTBEAT
        ]
        return ", ".join(map(self._name, silent or range(self._size)))

    def close(self) -> None:
        """When this returns, the ranks on this machine have let go of their memory."""
        if not self._closed:
            self.send(Stop())
            self._closed = True
            try:
                self._launcher.stop()
            finally:
                self._channel.close()

    def _died(self, rank: int, cause: str) -> None:
        self._deaths.append((rank, cause))
        self._wakeup.set()

    def _name(self, rank: int) -> str:
        handshake = self._handshakes.get(rank)
        return f"rank {self._first_rank + rank}" + (f" (pid {handshake.pid} on {handshake.node})" if handshake else "")

    def _replies(self, timeout: float) -> Iterator[tuple[int, Reply]]:
        for rank, data in self._channel.receive(timeout):
            self._last_seen[rank] = time.monotonic()
            if data:
                yield rank, self._decoder.decode(data)

    def _first_cause(self, failures: dict[int, Failed]) -> TpRuntimeError:
        """A rank that dies silently makes its peers' collectives fail, and their errors often arrive first."""
        began = time.monotonic()
        while True:
            for rank, reply in self._replies(0.02):
                if isinstance(reply, Failed):
                    failures.setdefault(rank, reply)
            waited = time.monotonic() - began
            if unreported := [(rank, cause) for rank, cause in self._deaths if rank not in failures]:
                if waited > _DEATH_GRACE:
                    return RankError(f"{self._name(unreported[0][0])} died: {unreported[0][1]}")
                continue
            rank, failed = next(iter(failures.items()))
            if failed.kind != RankError.__name__ or len(failures) == self._size or waited > _ERROR_GRACE:
                return getattr(errors, failed.kind, RankError)(f"{self._name(rank)} failed: {failed.text}")

    def _gather(
        self, kind: type[T], check: Callable[[], None], advance: Callable[[float], None] | None = None
    ) -> list[T]:
        replies: dict[int, T] = {}
        last_seen = time.monotonic()
        while len(replies) < self._size:
            check()
            for rank, reply in self.receive(1.0):
                last_seen = time.monotonic()
                if isinstance(reply, Handshake):
                    self._handshakes[rank] = reply
                if isinstance(reply, kind):
                    replies[rank] = reply
                elif isinstance(reply, StoreEntry):
                    self.send(reply)
                elif isinstance(reply, Progress) and advance:
                    advance(reply.loaded)
            if time.monotonic() - last_seen > _START_TIMEOUT:
                late = ", ".join(self._name(rank) for rank in range(self._size) if rank not in replies)
                raise RankError(f"{late} did not reply for {_START_TIMEOUT:g} s")
        return [replies[rank] for rank in sorted(replies)]
