"""The ranks of one tensor-parallel group, from their start to their end, and the socket that reaches them."""

from __future__ import annotations

import contextlib
import os
import queue
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec
import psutil
import zmq

from tp_plugins import errors
from tp_plugins.batch import PAGE
from tp_plugins.errors import ConfigError, RankError
from tp_runtime.launchers import Launcher
from tp_runtime.options import Options
from tp_runtime.plan import Plan
from tp_runtime.progress import progress_bar
from tp_runtime.results import RankInfo
from tp_workers.link import Endpoint
from tp_workers.messages import Allocate, Built, Command, Failed, Hello, Note, Progress, Ready, Reply

_START_TIMEOUT = 900.0  # seconds without a word from any rank
T = TypeVar("T")


class Bell:
    """Wakes the thread that polls it, from any other."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)

    def fileno(self) -> int:
        return self._reader.fileno()

    def ring(self) -> None:
        with contextlib.suppress(OSError):  # it is ringing already, or closed
            self._writer.send(b"!")

    def silence(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._reader.recv(4096)

    def close(self) -> None:
        self._reader.close()
        self._writer.close()


class RankGroup:
    """Each group has a socket of its own, so that nothing from the ranks that it replaces can reach it."""

    def __init__(self, launcher: Launcher, plan: Plan, folder: Path, bell: Bell) -> None:
        self._launcher, self._plan, self._bell = launcher, plan, bell
        self._inboxes = [b"%d in" % rank for rank in range(len(plan.builds))]
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.linger = self._socket.sndhwm = self._socket.rcvhwm = 0
        self._endpoint = Endpoint(f"ipc://{folder}/{secrets.token_hex(4)}")
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(bell.fileno(), zmq.POLLIN)
        self._decoder = msgspec.msgpack.Decoder(Reply)
        self._deaths: queue.SimpleQueue[tuple[int, str]] = queue.SimpleQueue()
        self._hellos: dict[int, Hello] = {}
        self.ranks: list[RankInfo] = []
        self.blocks = 0

    def start(self, options: Options, check: Callable[[], None] = lambda: None) -> None:
        """Launch the ranks and wait until they can run steps. `check` may raise to give up."""
        self._socket.bind(self._endpoint.address)
        self._launcher.start(self._endpoint, self._died)
        builds = self._plan.builds
        self._gather(Hello, check)
        for inbox, build in zip(self._inboxes, builds, strict=True):
            self._socket.send_multipart([inbox, msgspec.msgpack.encode(build)])
        with progress_bar("Loading", sum(build.shard.weight_bytes for build in builds), options.progress) as advance:
            fit = min(built.blocks for built in self._gather(Built, check, advance))
            self.blocks = self._block_count(fit, options)
            self.send(Allocate(self.blocks))
            readies = self._gather(Ready, check)
        self.ranks = [
            RankInfo(
                rank=rank, **msgspec.structs.asdict(self._hellos[rank]), engine=self._plan.engine, memory=ready.memory
            )
            for rank, ready in enumerate(readies)
        ]

    def send(self, command: Command) -> None:
        data = msgspec.msgpack.encode(command)
        for inbox in self._inboxes:
            self._socket.send_multipart([inbox, data])

    def receive(self, timeout: float) -> Iterator[tuple[int, Reply]]:
        """Wait for a reply or the bell, and give what has come. A rank's failure or death is raised."""
        if self._bell.fileno() in dict(self._poller.poll(int(1000 * timeout))):
            self._bell.silence()
        dying = not self._deaths.empty()
        while self._socket.poll(200 if dying else 0):  # a rank's last words say more than the news of its death
            sender, data = self._socket.recv_multipart()
            rank, reply = int(sender.split()[0]), self._decoder.decode(data)
            if isinstance(reply, Failed):
                raise getattr(errors, reply.kind)(f"{self._name(rank)} failed: {reply.text}")
            yield rank, reply
        if dying:
            rank, cause = self._deaths.get()
            raise RankError(f"{self._name(rank)} died: {cause}")

    def close(self) -> None:
        """When this returns, the ranks on this machine have let go of their memory."""
        local = [process for hello in self._hellos.values() if (process := _rank_process(hello))]
        try:
            self._launcher.stop()
        finally:
            self._context.destroy()
            Path(self._endpoint.address.removeprefix("ipc://")).unlink(missing_ok=True)
        for process in local:
            with contextlib.suppress(psutil.Error):
                process.kill()  # a stopped or hung rank hears nothing else
        deadline = time.monotonic() + 30
        while any(map(_holds_memory, local)) and time.monotonic() < deadline:
            time.sleep(0.02)

    def _died(self, rank: int, cause: str) -> None:
        self._deaths.put((rank, cause))
        self._bell.ring()

    def _name(self, rank: int) -> str:
        hello = self._hellos.get(rank)
        return f"rank {rank} (pid {hello.pid} on {hello.node})" if hello else f"rank {rank}"

    def _gather(
        self, kind: type[T], check: Callable[[], None], advance: Callable[[float], None] | None = None
    ) -> list[T]:
        """One reply of this kind from every rank."""
        replies: dict[int, T] = {}
        heard = time.monotonic()
        while len(replies) < len(self._inboxes):
            check()
            for rank, reply in self.receive(1.0):
                heard = time.monotonic()
                if isinstance(reply, Hello):
                    self._hellos[rank] = reply
                if isinstance(reply, kind):
                    replies[rank] = reply
                elif isinstance(reply, Note):
                    self.send(reply)
                elif isinstance(reply, Progress) and advance:
                    advance(reply.loaded)
            if time.monotonic() - heard > _START_TIMEOUT:
                late = ", ".join(self._name(rank) for rank in range(len(self._inboxes)) if rank not in replies)
                raise RankError(f"{late} said nothing for {_START_TIMEOUT:g} s while starting")
        return [replies[rank] for rank in sorted(replies)]

    def _block_count(self, fit: int, options: Options) -> int:
        limits = self._plan.limits
        blocks = options.num_gpu_blocks_override or min(fit, limits.sequences * limits.blocks_each)
        needed = limits.blocks_each if options.max_model_len else 1
        if blocks < needed:
            raise ConfigError(
                f"the model does not fit: the KV cache has room for {blocks * PAGE} tokens and needs {needed * PAGE}; "
                "use more ranks, a higher gpu_memory_utilization, or a lower max_model_len or max_loras"
            )
        return blocks


def _rank_process(hello: Hello) -> psutil.Process | None:
    """The rank's process, if it runs on this machine and is not this one."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(hello.pid)
        if hello.pid != os.getpid() and "RankActor" in " ".join(process.cmdline()):
            return process
    return None


def _holds_memory(process: psutil.Process) -> bool:
    try:
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error:
        return False
