"""The tensor-parallel groups behind one `LLM`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

from tp_runtime.coordinator import Coordinator
from tp_runtime.launchers import make_launcher
from tp_runtime.options import Options
from tp_runtime.plan import Plan
from tp_runtime.results import RankInfo
from tp_runtime.scheduling.request import Request


class Replicas:
    """`plan_for` is given the kind of device that the launcher found."""

    def __init__(self, options: Options, plan_for: Callable[[str], Plan], folder: Path) -> None:
        with contextlib.ExitStack() as stack:
            launcher = make_launcher(options)
            stack.callback(launcher.close)
            self.plan = plan_for(launcher.device)
            self.coordinators = [Coordinator(launcher, self.plan, options, folder)]
            stack.callback(self.coordinators[0].close)
            self.close = stack.pop_all().close

    def submit(self, requests: Sequence[Request]) -> None:
        self.coordinators[0].submit(requests)

    def cancel(self, requests: Sequence[Request]) -> None:
        self.coordinators[0].cancel(requests)

    def ranks(self) -> list[RankInfo]:
        return [rank for coordinator in self.coordinators for rank in coordinator.group.ranks]
