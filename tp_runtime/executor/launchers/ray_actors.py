"""One Ray actor for each rank, in a placement group: the caller's, or else one of their own."""

from __future__ import annotations

import contextlib
import gc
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
from ray.util.placement_group import PlacementGroup, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from tp_plugins.errors import ConfigError, RankError
from tp_runtime.executor.launchers.ray_callers_group import SHARE, CallersGroup, Claim
from tp_runtime.executor.launchers.ray_session import ALL_GPUS_VISIBLE, LOOPBACK, RaySession
from tp_runtime.logger import log
from tp_runtime.options import Options
from tp_workers.actor import Assignment, RankActor
from tp_workers.placement import PlacementActor, create_placement_group
from tp_workers.processes import Process, kill_local
from tp_workers.protocol.channel import Endpoint
from tp_workers.weights.driver_files import FileRequest, answer

_ACTOR_START_TIMEOUT = 300.0  # seconds
_Actor, _PlacementActor = ray.remote(RankActor), ray.remote(PlacementActor)


class _ActorMonitor:
    """A thread that watches one actor, and serves it the driver's files through the object store."""

    def __init__(self, actor: Any, assignment: Assignment, died: Callable[[int, str], None]) -> None:
        self.actor = actor
        self.process: Process | None = None
        self._results: queue.SimpleQueue[Future | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(assignment, died), name="rank monitor", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._results.put(None)
        self._thread.join()

    def awaits_room(self) -> bool:
        """An actor has a pid once it has its resources, which is long before it has imported torch."""
        known = ray._private.state.actors(self.actor._actor_id.hex())
        return not known.get("Pid") and self._thread.is_alive()

    def _result(self, reference: ray.ObjectRef) -> Any:
        reference.future().add_done_callback(self._results.put)
        future = self._results.get()
        return future and future.result()

    def _run(self, assignment: Assignment, died: Callable[[int, str], None]) -> None:
        try:
            self.process = self._result(self.actor.start.remote(assignment))
            if not self.process:
                return
            RaySession.adopt(self.process)
            event, announced = self._result(self.actor.next_event.remote(None)), False
            while isinstance(event, FileRequest):
                if event.count and not announced:
                    log.info("Rank %d cannot see %s, so files go through the object store", assignment.rank, event.path)
                    announced = True
                event = self._result(self.actor.next_event.remote(numpy.frombuffer(answer(event), numpy.uint8)))
        except Exception as error:
            event = str(error)
        if event:
            died(assignment.rank, event)


class RayLauncher:
    replaces_ranks = True

    def __init__(self, options: Options, index: int = 0) -> None:
        self._options, self._size, self._index = options, options.tensor_parallel_size, index
        self._total_ranks = self._size * options.data_parallel_size
        self._one_node = options.all_reduce == "peer"
        self._monitors: list[_ActorMonitor] = []
        self._predecessors: list[Process] = []
        self._placement: PlacementGroup | None = None
        self._placement_actor: Any = None
        RaySession.enter()
        has_gpus = ray.cluster_resources().get("GPU", 0) > 0
        self.device = "cpu" if options.engine == "cpu" or (options.engine == "auto" and not has_gpus) else "cuda"
        self.host = None if RaySession.embedded else ray.util.get_node_ip_address()
        if self.device == "cuda":
            self._kind, self._amount = "GPU", SHARE if options.share_gpus else 1.0
        else:  # a machine of our own may have more ranks than cores
            self._kind, self._amount = "CPU", SHARE if RaySession.embedded else 1.0
        try:
            indices = options.placement_group_bundle_indices
            self._callers_group = CallersGroup.find(self._kind, self._amount, self._total_ranks, indices)
        except BaseException:
            RaySession.leave()
            raise

    def start(self, endpoint: Endpoint, died: Callable[[int, str], None], check: Callable[[], None]) -> None:
        self.check()
        RaySession.restore_home()
        try:
            if group := self._callers_group:
                placement, claims = group.placement, group.claims[self._index * self._size :][: self._size]
            else:
                placement, claims = self._place(check), [Claim(rank, self._amount) for rank in range(self._size)]
            for rank, claim in enumerate(claims):
                actor = self._create_actor(placement, claim)
                assignment = Assignment(
                    rank, endpoint, self._environment(rank), self._total_ranks, (*self._predecessors,)
                )
                self._monitors.append(_ActorMonitor(actor, assignment, died))
            if group:
                self._wait_for_room(group, check)
        except RayError as error:
            raise RankError(f"Ray did not start the ranks: {error}") from error

    def check(self) -> None:
        RaySession.check()

    def stop(self) -> None:
        monitors, placement, self._monitors, self._placement = self._monitors, self._placement, [], None
        for monitor in monitors:
            monitor.stop()
        processes = [monitor.process for monitor in monitors if monitor.process]
        self._predecessors = [*self._predecessors, *processes][-4 * self._size :]
        creator, self._placement_actor = self._placement_actor, None
        with contextlib.suppress(RayError):
            for monitor in monitors if ray.is_initialized() else ():
                ray.kill(monitor.actor)
        kill_local(processes)  # before their GPUs are offered to others
        with contextlib.suppress(RayError):
            if placement and ray.is_initialized():
                remove_placement_group(placement)
            if creator and ray.is_initialized():
                ray.kill(creator)

    def close(self) -> None:
        try:
            self.stop()
        finally:
            RaySession.leave()

    def _create_actor(self, placement: PlacementGroup, claim: Claim) -> Any:
        needs: dict[str, Any] = {"num_cpus": 0, "num_gpus": 0, f"num_{self._kind.lower()}s": claim.amount}
        if self.device == "cuda" and not RaySession.embedded:
            needs["runtime_env"] = {"env_vars": ALL_GPUS_VISIBLE}
        strategy = PlacementGroupSchedulingStrategy(placement, claim.bundle_index)
        return _Actor.options(**needs, scheduling_strategy=strategy).remote()

    def _wait_for_room(self, group: CallersGroup, check: Callable[[], None]) -> None:
        """Ray would leave an actor pending for ever in a bundle that others have filled."""
        timeout, began = self._options.placement_timeout, time.monotonic()
        while any(monitor.awaits_room() for monitor in self._monitors):
            check()
            self.check()
            if time.monotonic() - began > timeout:
                raise ConfigError(
                    f"after placement_timeout={timeout:g} s, {group.shortage()}; other actors must leave each rank "
                    f"{group.claims[0].amount:g} of a {self._kind}{self._other_llm_hint()}"
                )
            time.sleep(0.1)

    def _place(self, check: Callable[[], None]) -> PlacementGroup:
        kind, amount = self._kind, self._amount
        asked = f"{self._total_ranks} ranks with {amount:g} {kind} each"
        asked += ", a group's on one node for all_reduce='peer'" * self._one_node
        advice = "lower tensor_parallel_size" + (", or pass share_gpus=True or engine='cpu'" if kind == "GPU" else "")
        total = ray.cluster_resources().get(kind, 0)
        if RaySession.embedded and amount * self._total_ranks > total:
            raise ConfigError(f"cannot place {asked}: this machine has {total:g} {kind}s; {advice}")
        self._placement = self._create_placement_group([{kind: amount}] * self._size)
        timeout, began, announced = self._options.placement_timeout, time.monotonic(), False
        while not self._placement.wait(1):
            check()
            self.check()
            if not announced:
                gc.collect()  # a dropped LLM in a reference cycle may hold the room
                log.info("Waiting up to %g s for room for %s%s", timeout, asked, self._other_llm_hint())
                announced = True
            if time.monotonic() - began > timeout:
                raise ConfigError(
                    f"cannot place {asked} within placement_timeout={timeout:g} s: the cluster has {total:g} {kind}s, "
                    f"{ray.available_resources().get(kind, 0):g} of them free; add nodes, wait longer, or {advice}"
                    + self._other_llm_hint()
                )
        return self._placement

    def _create_placement_group(self, bundles: list[dict[str, float]]) -> PlacementGroup:
        """A driver's goes with its job. Inside an actor or a task, it takes a `PlacementActor` to make it go."""
        context = ray.get_runtime_context()
        if context.worker.mode != ray.WORKER_MODE:
            return create_placement_group(bundles, self._one_node)
        here = NodeAffinitySchedulingStrategy(context.get_node_id(), soft=False)
        actor_class = _PlacementActor.options(num_cpus=0, lifetime="detached", scheduling_strategy=here)
        self._placement_actor = actor_class.remote(Process.local())
        return ray.get(self._placement_actor.create.remote(bundles, self._one_node), timeout=_ACTOR_START_TIMEOUT)

    def _other_llm_hint(self) -> str:
        """In `llm = LLM(...)`, the old value is still open while the new one starts."""
        if RaySession.num_users > self._options.data_parallel_size:
            return "; another LLM of this process is open, and keeps its ranks until you close or `del` it"
        return ""

    def _environment(self, rank: int) -> dict[str, str]:
        environment = {}
        if RaySession.embedded:
            environment = LOOPBACK | {"HOME": os.path.expanduser("~")}  # for the caches of compiled kernels
            if threads := os.environ.get("OMP_NUM_THREADS"):
                environment["OMP_NUM_THREADS"] = threads
        if self._options.share_gpus:
            environment["NCCL_HOSTID"] = f"tp-runtime-{rank}"  # NCCL refuses two ranks of one host on one GPU
        return environment
