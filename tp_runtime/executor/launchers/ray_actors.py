"""One Ray actor for each rank, in a placement group."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy
import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tp_plugins.errors import ConfigError, RankError
from tp_runtime.executor.launchers.ray_session import ALL_GPUS_VISIBLE, LOOPBACK, RaySession
from tp_runtime.logger import log
from tp_runtime.options import Options
from tp_workers.actor import Assignment, RankActor
from tp_workers.processes import Process, kill_local
from tp_workers.protocol.channel import Endpoint
from tp_workers.weights.driver_files import FileRequest, answer

_SHARE = 0.01  # what a rank claims of a device that ranks divide among themselves
_Actor = ray.remote(RankActor)


class _ActorMonitor:
    """A thread that watches one actor, and answers its questions about the driver's files through the object store."""

    def __init__(self, actor: Any, assignment: Assignment, died: Callable[[int, str], None]) -> None:
        self.actor = actor
        self.process: Process | None = None
        self._results: queue.SimpleQueue[Future | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._attend, args=(assignment, died), name="attendant", daemon=True)
        self._thread.start()

    def dismiss(self) -> None:
        self._results.put(None)
        self._thread.join()

    def _result(self, reference: ray.ObjectRef) -> Any:
        reference.future().add_done_callback(self._results.put)
        future = self._results.get()
        return future and future.result()

    def _attend(self, assignment: Assignment, died: Callable[[int, str], None]) -> None:
        try:
            self.process = self._result(self.actor.start.remote(assignment))
            if not self.process:
                return
            RaySession.adopt(self.process)
            heard, announced = self._result(self.actor.attend.remote(None)), False
            while isinstance(heard, FileRequest):
                if heard.count and not announced:
                    log.info("Rank %d cannot see %s, so files go through the object store", assignment.rank, heard.path)
                    announced = True
                heard = self._result(self.actor.attend.remote(numpy.frombuffer(answer(heard), numpy.uint8)))
        except Exception as error:
            heard = str(error)
        if heard:
            died(assignment.rank, heard)


class RayLauncher:
    replaces_ranks = True

    def __init__(self, options: Options) -> None:
        self._options, self._ranks = options, options.tensor_parallel_size
        self._everyone = self._ranks * options.data_parallel_size
        self._monitors: list[_ActorMonitor] = []
        self._predecessors: list[Process] = []
        self._placement: PlacementGroup | None = None
        RaySession.enter()
        has_gpus = ray.cluster_resources().get("GPU", 0) > 0
        self.device = "cpu" if options.engine == "cpu" or (options.engine == "auto" and not has_gpus) else "cuda"
        self.host = None if RaySession.embedded else ray.util.get_node_ip_address()

    def start(self, endpoint: Endpoint, died: Callable[[int, str], None], check: Callable[[], None]) -> None:
        if not ray.is_initialized():
            raise RankError("Ray has been shut down")
        if self.device == "cuda":
            cpus, gpus = 0.0, _SHARE if self._options.share_gpus else 1.0
        else:  # a machine of our own may have more ranks than cores
            cpus, gpus = _SHARE if RaySession.embedded else 1.0, 0.0
        needs: dict[str, Any] = {"num_cpus": cpus, "num_gpus": gpus}
        if gpus and not RaySession.embedded:
            needs["runtime_env"] = {"env_vars": ALL_GPUS_VISIBLE}
        try:
            placement = self._place({"GPU": gpus} if gpus else {"CPU": cpus}, check)
            for rank in range(self._ranks):
                strategy = PlacementGroupSchedulingStrategy(placement, rank)
                actor = _Actor.options(**needs, scheduling_strategy=strategy).remote()
                assignment = Assignment(rank, endpoint, self._environment(rank), self._everyone, (*self._predecessors,))
                self._monitors.append(_ActorMonitor(actor, assignment, died))
        except RayError as error:
            raise RankError(f"Ray did not start the ranks: {error}") from error

    def stop(self) -> None:
        monitors, placement, self._monitors, self._placement = self._monitors, self._placement, [], None
        for monitor in monitors:
            monitor.dismiss()
        processes = [monitor.process for monitor in monitors if monitor.process]
        self._predecessors = [*self._predecessors, *processes][-4 * self._ranks :]
        if ray.is_initialized():
            with contextlib.suppress(RayError):
                for monitor in monitors:
                    ray.kill(monitor.actor)
                if placement:
                    remove_placement_group(placement)
        kill_local(processes)

    def close(self) -> None:
        try:
            self.stop()
        finally:
            RaySession.leave()

    def _place(self, bundle: dict[str, float], check: Callable[[], None]) -> PlacementGroup:
        ((kind, amount),) = bundle.items()
        asked = f"{self._everyone} ranks with {amount:g} {kind} each"
        advice = "lower tensor_parallel_size" + (", or pass share_gpus=True or engine='cpu'" if kind == "GPU" else "")
        total = ray.cluster_resources().get(kind, 0)
        if RaySession.embedded and amount * self._everyone > total:
            raise ConfigError(f"cannot place {asked}: this machine has {total:g} {kind}s; {advice}")
        self._placement = placement_group([bundle] * self._ranks, strategy="PACK")
        timeout, began, announced = self._options.placement_timeout, time.monotonic(), False
        while not self._placement.wait(1):
            check()
            if time.monotonic() - began > timeout:
                raise ConfigError(
                    f"cannot place {asked} within placement_timeout={timeout:g} s: the cluster has {total:g} {kind}s, "
                    f"{ray.available_resources().get(kind, 0):g} of them free; add nodes, wait longer, or {advice}"
                )
            if not announced:
                log.info("Waiting up to %g s for room for %s", timeout, asked)
                announced = True
        return self._placement

    def _environment(self, rank: int) -> dict[str, str]:
        environment = {}
        if RaySession.embedded:
            environment = LOOPBACK | {"HOME": os.path.expanduser("~")}  # for the caches of compiled kernels
        if self._options.share_gpus:
            environment["NCCL_HOSTID"] = f"tp-runtime-{rank}"  # NCCL refuses two ranks of one host on one GPU
        return environment
