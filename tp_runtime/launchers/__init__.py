"""Launchers start the ranks' processes and watch them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from tp_runtime.options import Options
from tp_workers.link import Endpoint


class Launcher(Protocol):
    device: str  # "cpu" or "cuda"

    def start(self, endpoint: Endpoint, died: Callable[[int, str], None]) -> None:
        """Start every rank. `died(rank, cause)` may be called from any thread."""

    def stop(self) -> None:
        """End the ranks, whatever they are doing. `start` may follow."""

    def close(self) -> None:
        """Give back what the launcher holds."""


def make_launcher(options: Options) -> Launcher:
    from tp_runtime.launchers.ray_actors import RayLauncher

    return RayLauncher(options)
