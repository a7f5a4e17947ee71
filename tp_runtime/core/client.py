"""The tensor-parallel groups behind one `LLM`."""

from __future__ import annotations

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import as_completed
from pathlib import Path

from tp_plugins.errors import TpRuntimeError
from tp_runtime.core.engine_core import EngineCore
from tp_runtime.core.request import Request
from tp_runtime.core.routing import Router
from tp_runtime.executor.launchers import make_launcher
from tp_runtime.loader.executor_config import ExecutorConfig
from tp_runtime.options import Options
from tp_runtime.outputs import RankInfo


class EngineCoreClient:
    """`configure` is given the kind of device that the launcher found."""

    def __init__(self, options: Options, configure: Callable[[str], ExecutorConfig], folder: Path) -> None:
        self._router = Router(options.data_parallel_size, options.max_loras)
        self._lock = threading.Lock()
        self._closing = False
        self.cores: list[EngineCore] = []
        with contextlib.ExitStack() as stack:
            count = options.data_parallel_size
            launchers = [stack.enter_context(contextlib.closing(make_launcher(options))) for _ in range(count)]
            self.executor_config = configure(launchers[0].device)
            for index, launcher in enumerate(launchers):
                self.cores.append(EngineCore(launcher, self.executor_config, options, folder, index, self._take_over))
                stack.callback(self.cores[-1].close)
            stack.callback(setattr, self, "_closing", True)
            for started in as_completed(core.started for core in self.cores):
                started.result()
            self.close = stack.pop_all().close

    def submit(self, requests: Sequence[Request]) -> None:
        """Groups that are replacing their ranks get requests only if all are."""
        with self._lock:
            groups = dict(enumerate(self.cores))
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
                    if all(group.ended for group in self.cores):
                        raise
                    refused += share
        if refused:
            self.submit(refused)

    def cancel(self, requests: Sequence[Request]) -> None:
        for core in self.cores:
            core.cancel(requests)

    def ranks(self) -> list[RankInfo]:
        return [rank for core in self.cores for rank in core.executor.ranks]

    def _take_over(self, requests: Sequence[Request]) -> None:
        """The requests of a group that has given up go to the others."""
        if self._closing:
            raise TpRuntimeError("the runtime is closed")
        self.submit(requests)
