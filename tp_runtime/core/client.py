"""The tensor-parallel groups behind one `LLM`."""

from __future__ import annotations

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import as_completed
from pathlib import Path

from tp_plugins.errors import TpRuntimeError
from tp_runtime.core.engine_core import Coordinator
from tp_runtime.core.request import Request
from tp_runtime.core.routing import Router
from tp_runtime.executor.launchers import make_launcher
from tp_runtime.loader.executor_config import Plan
from tp_runtime.options import Options
from tp_runtime.outputs import RankInfo


class Replicas:
    """`plan_for` is given the kind of device that the launcher found."""

    def __init__(self, options: Options, plan_for: Callable[[str], Plan], folder: Path) -> None:
        self._router = Router(options.data_parallel_size, options.max_loras)
        self._lock = threading.Lock()
        self._closing = False
        self.coordinators: list[Coordinator] = []
        with contextlib.ExitStack() as stack:
            count = options.data_parallel_size
            launchers = [stack.enter_context(contextlib.closing(make_launcher(options))) for _ in range(count)]
            self.plan = plan_for(launchers[0].device)
            for index, launcher in enumerate(launchers):
                self.coordinators.append(Coordinator(launcher, self.plan, options, folder, index, self._take_over))
                stack.callback(self.coordinators[-1].close)
            stack.callback(setattr, self, "_closing", True)
            for started in as_completed(coordinator.started for coordinator in self.coordinators):
                started.result()
            self.close = stack.pop_all().close

    def submit(self, requests: Sequence[Request]) -> None:
        """Groups that are replacing their ranks get requests only if all are."""
        with self._lock:
            groups = dict(enumerate(self.coordinators))
            usable = [index for index, group in groups.items() if group.healthy and not group.ended]
            usable = usable or [index for index, group in groups.items() if not group.ended] or [0]
            loads = {index: groups[index].load for index in usable}
            shares = defaultdict(list)
            for request in requests:
                chosen = self._router.choose(request.adapter.number if request.adapter else None, loads)
                shares[chosen].append(request)
                loads[chosen] += 1
            refused = []
            for index, share in shares.items():
                try:
                    groups[index].submit(share)
                except TpRuntimeError:
                    if all(group.ended for group in self.coordinators):
                        raise
                    refused += share
        if refused:
            self.submit(refused)

    def cancel(self, requests: Sequence[Request]) -> None:
        for coordinator in self.coordinators:
            coordinator.cancel(requests)

    def ranks(self) -> list[RankInfo]:
        return [rank for coordinator in self.coordinators for rank in coordinator.group.ranks]

    def _take_over(self, requests: Sequence[Request]) -> None:
        """The requests of a group that has given up go to the others."""
        if self._closing:
            raise TpRuntimeError("the runtime is closed")
        self.submit(requests)
