"""Ranks that mpirun started. Process 0 is the driver as well as rank 0, and the others only serve."""

from __future__ import annotations

import atexit
import enum
import functools
import gc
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
from tp_runtime.executor.lifetime import wait_for_dropped
from tp_runtime.options import Options
from tp_workers.distributed.mpi import connect
from tp_workers.processes import machine, num_threads
from tp_workers.protocol.channel import Endpoint
from tp_workers.weights.driver_files import DriverFiles, FileRequest, answer
from tp_workers.weights.sources import Files
from tp_workers.worker import Worker, WorkerContext

_STOP_TIMEOUT = 20.0  # seconds for the ranks to finish the steps that they were sent
_ABORT_DELAY = 30.0  # seconds that a failed rank leaves the driver to report the cause and end the job


class _Tag(enum.IntEnum):
    MACHINE, START, DONE, FILE_REQUEST, FILE_REPLY = range(5)


class _RankConfig(msgspec.Struct, frozen=True):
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
            machines = {self.receive(rank, _Tag.MACHINE, str) for rank in range(1, self.size)}
            self.multi_node = bool(machines - {machine()})
            atexit.register(self._stop_workers)

    def send(self, rank: int, tag: _Tag, value: Any) -> None:
        self._control.Send(msgspec.msgpack.encode(value), rank, tag)

    def probe(self, tag: _Tag, rank: int = MPI.ANY_SOURCE) -> MPI.Status | None:
        status = MPI.Status()
        return status if self._control.Iprobe(rank, tag, status) else None

    def receive(self, rank: int, tag: _Tag, kind: Any) -> Any:
        while not (status := self.probe(tag, rank)):
            time.sleep(0.002 if tag == _Tag.FILE_REPLY else 0.02)  # a blocking receive would spin
        data = bytearray(status.Get_count())
        self._control.Recv(data, rank, tag)
        return msgspec.msgpack.decode(data, type=kind)

    def serve(self, config: _RankConfig) -> None:
        if config.share_gpus:
            os.environ["NCCL_HOSTID"] = f"tp-runtime-{self.rank}"  # NCCL refuses two ranks of one host on one GPU
        torch.set_num_threads(num_threads(os.environ.get("OMP_NUM_THREADS"), psutil.cpu_count() or 1, self._node.size))
        files = Files() if config.endpoint.machine == machine() else DriverFiles(self._file_requester())
        connector = functools.partial(connect, self._collectives)
        context = WorkerContext(self.rank, MPI.Get_processor_name(), self._device(config), files, connector)
        worker = Worker(context, config.endpoint)
        worker.serve()
        worker.close()  # not after a failure, when its peers may be stuck in a collective

    def worker_loop(self) -> NoReturn:
        """Serve each `LLM` that the driver opens, and exit when the driver does."""
        while config := self.receive(0, _Tag.START, _RankConfig | None):
            try:
                self.serve(config)
            except Exception as error:
                self.send(0, _Tag.DONE, str(error) or repr(error))
                time.sleep(_ABORT_DELAY)
                print(f"error: rank {self.rank} on {MPI.Get_processor_name()} failed: {error!r}", file=sys.stderr)
                MPI.COMM_WORLD.Abort(1)
            self.send(0, _Tag.DONE, "")
        sys.exit(0)

    def _stop_workers(self) -> None:
        if self.in_use and self.size > 1:  # ranks may be stuck in a collective
            sys.stdout.flush()
            MPI.COMM_WORLD.Abort(1)
        for rank in range(1, self.size):
            self.send(rank, _Tag.START, None)

    def _file_requester(self) -> Callable[[FileRequest], bytes]:
        lock = threading.Lock()

        def request_file(request: FileRequest) -> bytes:
            with lock:
                self.send(0, _Tag.FILE_REQUEST, request)
                return self.receive(0, _Tag.FILE_REPLY, bytes)

        return request_file

    def _device(self, config: _RankConfig) -> torch.device:
        if config.device == "cpu":
            return torch.device("cpu")
        gpus = torch.cuda.device_count()
        if not gpus or (gpus < self._node.size and not config.share_gpus):
            raise ConfigError(
                f"{MPI.Get_processor_name()} has {self._node.size} ranks and shows them {gpus} GPUs; "
                "start fewer ranks there, or pass share_gpus=True or engine='cpu'"
            )
        return torch.device("cuda", self._node.rank % gpus)


@functools.cache
def join_mpi_job() -> _World:
    """Returns in process 0 alone."""
    world = _World()
    return world.worker_loop() if world.rank else world


class MpiLauncher:
    replaces_ranks = False

    def __init__(self, options: Options) -> None:
        self._world, self._share_gpus = join_mpi_job(), options.share_gpus
        if self._world.in_use:
            gc.collect()  # the other may be a dropped LLM in a reference cycle
            wait_for_dropped()
        if self._world.in_use:
            raise ConfigError("the MPI ranks belong to another LLM, which is still open or has failed")
        if options.all_reduce == "peer" and self._world.multi_node:
            raise ConfigError("all_reduce='peer' needs all ranks on one node, and mpirun started them on several")
        on_cpu = options.engine == "cpu" or (options.engine == "auto" and not torch.cuda.device_count())
        self.device = "cpu" if on_cpu else "cuda"
        self.host = MPI.Get_processor_name() if self._world.multi_node else None
        self._serving: set[int] = set()
        self._failed = False
        self._stopped = threading.Event()
        self._monitor: threading.Thread | None = None

    def start(self, endpoint: Endpoint, died: Callable[[int, str], None], check: Callable[[], None]) -> None:
        if self._monitor:
            raise RankError("ranks that mpirun started cannot be replaced")
        world, config = self._world, _RankConfig(endpoint, self.device, self._share_gpus)
        world.in_use, self._serving = True, set(range(world.size))
        for rank in range(1, world.size):
            world.send(rank, _Tag.START, config)
        threading.Thread(target=self._serve, args=(config, died), name="rank", daemon=True).start()
        self._monitor = threading.Thread(target=self._run_monitor, args=(died,), name="rank monitor", daemon=True)
        self._monitor.start()

    def check(self) -> None:
        pass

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

    def _serve(self, config: _RankConfig, died: Callable[[int, str], None]) -> None:
        try:
            self._world.serve(config)
        except Exception as error:
            self._failed = True
            died(0, str(error) or repr(error))
        self._serving.discard(0)

    def _run_monitor(self, died: Callable[[int, str], None]) -> None:
        """Serve the driver's files to the ranks, and report those that fail."""
        world, last_request = self._world, 0.0
        while not self._stopped.wait(0.001 if time.monotonic() - last_request < 1 else 0.05):
            while status := world.probe(_Tag.FILE_REQUEST):
                request = world.receive(status.source, _Tag.FILE_REQUEST, FileRequest)
                world.send(status.source, _Tag.FILE_REPLY, answer(request))
                last_request = time.monotonic()
            while status := world.probe(_Tag.DONE):
                if cause := world.receive(status.source, _Tag.DONE, str):
                    self._failed = True
                    died(status.source, cause)
                self._serving.discard(status.source)
