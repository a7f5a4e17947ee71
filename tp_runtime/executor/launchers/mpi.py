"""Ranks that mpirun started. Process 0 is the driver as well as rank 0, and the others only serve."""

from __future__ import annotations

import atexit
import enum
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import msgspec
import psutil
import torch
from mpi4py import MPI

from tp_plugins.errors import ConfigError, RankError
from tp_runtime.options import Options
from tp_workers.distributed.mpi import connect
from tp_workers.processes import machine
from tp_workers.protocol.channel import Endpoint
from tp_workers.weights.driver_files import DriverFiles, FileRequest, answer
from tp_workers.weights.sources import Files
from tp_workers.worker import Worker, WorkerContext

_STOP_TIMEOUT = 20.0  # seconds for the ranks to finish the steps that they were sent
_LAST_RESORT = 30.0  # seconds that a failed rank leaves the driver to report the cause and end the job


class _Tag(enum.IntEnum):
    MACHINE, ORDER, DONE, QUESTION, ANSWER = range(5)


class _Order(msgspec.Struct, frozen=True):
    endpoint: Endpoint
    device: str
    share_gpus: bool


class _World:
    """This process's place in the job. Messages are msgpack, since mpi4py's own are pickles."""

    def __init__(self) -> None:
        self.rank, self.size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
        started = int(os.environ.get("OMPI_COMM_WORLD_SIZE") or os.environ.get("PMI_SIZE") or self.size)
        if started != self.size:
            raise ConfigError(f"{started} processes were started but mpi4py sees {self.size}; it uses another MPI")
        if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
            raise ConfigError("this MPI library lacks MPI_THREAD_MULTIPLE, which the mpi launcher needs")
        self._control, self._collectives = MPI.COMM_WORLD.Dup(), MPI.COMM_WORLD.Dup()
        self._node = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
        self.in_use = False  # ranks are serving, or have failed
        if self.rank:
            self.send(0, _Tag.MACHINE, machine())
        else:
            self.spread = {self.receive(rank, _Tag.MACHINE, str) for rank in range(1, self.size)} - {machine()} != set()
            atexit.register(self._dismiss)

    def send(self, rank: int, tag: _Tag, value: Any) -> None:
        self._control.Send(msgspec.msgpack.encode(value), rank, tag)

    def waiting(self, tag: _Tag, rank: int = MPI.ANY_SOURCE) -> MPI.Status | None:
        status = MPI.Status()
        return status if self._control.Iprobe(rank, tag, status) else None

    def receive(self, rank: int, tag: _Tag, kind: Any) -> Any:
        while not (status := self.waiting(tag, rank)):
            time.sleep(0.002 if tag == _Tag.ANSWER else 0.02)  # a blocking receive would spin
        data = bytearray(status.Get_count())
        self._control.Recv(data, rank, tag)
        return msgspec.msgpack.decode(data, type=kind)

    def serve(self, order: _Order) -> None:
        if order.share_gpus:
            os.environ["NCCL_HOSTID"] = f"tp-runtime-{self.rank}"  # NCCL refuses two ranks of one host on one GPU
        cores = min(len(os.sched_getaffinity(0)), (psutil.cpu_count() or 1) // self._node.size)
        torch.set_num_threads(max(cores, 1))
        files = Files() if order.endpoint.machine == machine() else DriverFiles(self._asker())
        joins = functools.partial(connect, self._collectives)
        Worker(
            WorkerContext(self.rank, MPI.Get_processor_name(), self._device(order), files, joins), order.endpoint
        ).serve()

    def follow(self) -> NoReturn:
        """Serve each `LLM` that the driver opens, and exit when the driver does."""
        while order := self.receive(0, _Tag.ORDER, _Order | None):
            try:
                self.serve(order)
            except Exception as error:
                self.send(0, _Tag.DONE, str(error) or repr(error))
                time.sleep(_LAST_RESORT)
                print(f"error: rank {self.rank} on {MPI.Get_processor_name()} failed: {error!r}", file=sys.stderr)
                MPI.COMM_WORLD.Abort(1)
            self.send(0, _Tag.DONE, "")
        sys.exit(0)

    def _dismiss(self) -> None:
        if self.in_use and self.size > 1:  # ranks may be stuck in a collective
            sys.stdout.flush()
            MPI.COMM_WORLD.Abort(1)
        for rank in range(1, self.size):
            self.send(rank, _Tag.ORDER, None)

    def _asker(self) -> Callable[[FileRequest], bytes]:
        lock = threading.Lock()

        def ask(question: FileRequest) -> bytes:
            with lock:
                self.send(0, _Tag.QUESTION, question)
                return self.receive(0, _Tag.ANSWER, bytes)

        return ask

    def _device(self, order: _Order) -> torch.device:
        if order.device == "cpu":
            return torch.device("cpu")
        gpus = torch.cuda.device_count()
        if not gpus or (gpus < self._node.size and not order.share_gpus):
            raise ConfigError(
                f"{MPI.Get_processor_name()} has {self._node.size} ranks and shows them {gpus} GPUs; "
                "start fewer ranks there, or pass share_gpus=True or engine='cpu'"
            )
        return torch.device("cuda", self._node.rank % gpus)


@functools.cache
def join_mpi_job() -> _World:
    """Returns in process 0 alone."""
    world = _World()
    return world.follow() if world.rank else world


class MpiLauncher:
    replaces_ranks = False

    def __init__(self, options: Options) -> None:
        self._world, self._share_gpus = join_mpi_job(), options.share_gpus
        if self._world.in_use:
            raise ConfigError("the MPI ranks belong to another LLM, which is still open or has failed")
        on_cpu = options.engine == "cpu" or (options.engine == "auto" and not torch.cuda.is_available())
        self.device = "cpu" if on_cpu else "cuda"
        self.host = MPI.Get_processor_name() if self._world.spread else None
        self._serving: set[int] = set()
        self._failed = False
        self._stopped = threading.Event()
        self._monitor: threading.Thread | None = None

    def start(self, endpoint: Endpoint, died: Callable[[int, str], None], check: Callable[[], None]) -> None:
        if self._monitor:
            raise RankError("ranks that mpirun started cannot be replaced")
        world, order = self._world, _Order(endpoint, self.device, self._share_gpus)
        world.in_use, self._serving = True, set(range(world.size))
        for rank in range(1, world.size):
            world.send(rank, _Tag.ORDER, order)
        threading.Thread(target=self._serve, args=(order, died), name="rank", daemon=True).start()
        self._monitor = threading.Thread(target=self._attend, args=(died,), name="attendant", daemon=True)
        self._monitor.start()

    def stop(self) -> None:
        """A rank cannot be killed without ending the job, so those that do not stop are ended as the driver exits."""
        if self._monitor and not self._stopped.is_set():
            deadline = time.monotonic() + _STOP_TIMEOUT
            while self._serving and not self._failed and time.monotonic() < deadline:
                time.sleep(0.01)
            self._stopped.set()
            self._monitor.join()
            self._world.in_use = self._failed or bool(self._serving)

    def close(self) -> None:
        self.stop()

    def _serve(self, order: _Order, died: Callable[[int, str], None]) -> None:
        try:
            self._world.serve(order)
        except Exception as error:
            self._failed = True
            died(0, str(error) or repr(error))
        self._serving.discard(0)

    def _attend(self, died: Callable[[int, str], None]) -> None:
        """Answer the ranks' questions about the driver's files, and hear of their ends."""
        world, asked = self._world, 0.0
        while not self._stopped.wait(0.001 if time.monotonic() - asked < 1 else 0.05):
            while status := world.waiting(_Tag.QUESTION):
                world.send(status.source, _Tag.ANSWER, answer(world.receive(status.source, _Tag.QUESTION, FileRequest)))
                asked = time.monotonic()
            while status := world.waiting(_Tag.DONE):
                if cause := world.receive(status.source, _Tag.DONE, str):
                    self._failed = True
                    died(status.source, cause)
                self._serving.discard(status.source)
