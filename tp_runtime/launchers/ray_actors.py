"""One Ray actor for each rank, in a placement group."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tp_plugins.errors import ConfigError
from tp_runtime.launchers.ray_session import LOOPBACK, RaySession
from tp_runtime.options import Options
from tp_workers.actor import RankActor
from tp_workers.link import Endpoint

_SHARED_GPU = 0.01  # the fraction that a rank claims; `gpu_memory_utilization` divides the memory
_CPU = 0.01  # ranks on a CPU divide the cores among themselves, so there may be more ranks than cores


class RayLauncher:
    def __init__(self, options: Options) -> None:
        self._options, self._ranks = options, options.tensor_parallel_size
        self._actors: list[Any] = []
        self._running: list[ray.ObjectRef] = []
        self._placement: PlacementGroup | None = None
        RaySession.enter()
        has_gpus = ray.cluster_resources().get("GPU", 0) > 0
        self.device = "cpu" if options.engine == "cpu" or (options.engine == "auto" and not has_gpus) else "cuda"

    def start(self, endpoint: Endpoint, died: Callable[[int, str], None]) -> None:
        gpus = 0.0 if self.device == "cpu" else _SHARED_GPU if self._options.share_gpus else 1.0
        placement = self._place({"CPU": _CPU} | ({"GPU": gpus} if gpus else {}))
        threads = max(1, len(os.sched_getaffinity(0)) // self._ranks)
        for rank in range(self._ranks):
            strategy = PlacementGroupSchedulingStrategy(placement, rank)
            actor = ray.remote(RankActor).options(num_cpus=_CPU, num_gpus=gpus, scheduling_strategy=strategy).remote()
            self._actors.append(actor)
            self._running.append(actor.serve.remote(rank, endpoint, self._environment(rank), threads))  # type: ignore[attr-defined]

            def ended(future: Future, rank: int = rank) -> None:
                died(rank, str(future.exception() or "it stopped"))

            self._running[-1].future().add_done_callback(ended)

    def stop(self) -> None:
        if ray.is_initialized():
            for actor in self._actors:
                ray.kill(actor)
            if self._placement:
                remove_placement_group(self._placement)
        self._actors, self._running, self._placement = [], [], None

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(RaySession.leave)
            self.stop()

    def _place(self, bundle: dict[str, float]) -> PlacementGroup:
        asked = f"{self._ranks} ranks" + (f" with {bundle['GPU']:g} GPU each" if "GPU" in bundle else "")
        advice = "; lower tensor_parallel_size, or pass share_gpus=True or engine='cpu'" if "GPU" in bundle else ""
        gpus = ray.cluster_resources().get("GPU", 0)
        if RaySession.embedded and bundle.get("GPU", 0) * self._ranks > gpus:
            raise ConfigError(f"cannot place {asked}: this machine has {gpus:g} GPUs{advice}")
        self._placement = placement_group([bundle] * self._ranks, strategy="PACK")
        if not self._placement.wait(timeout := self._options.placement_timeout):
            free = ray.available_resources()
            raise ConfigError(
                f"cannot place {asked} within placement_timeout={timeout:g} s: the cluster has "
                f"{free.get('GPU', 0):g} GPUs and {free.get('CPU', 0):g} CPUs free{advice}"
            )
        return self._placement

    def _environment(self, rank: int) -> dict[str, str]:
        environment = dict(LOOPBACK)
        if RaySession.embedded:
            environment["HOME"] = os.path.expanduser("~")  # for the caches of compiled kernels
        if self._options.share_gpus:
            environment["NCCL_HOSTID"] = f"tp-runtime-{rank}"  # NCCL refuses two ranks of one host on one GPU
        return environment
