"""Launchers start the ranks' processes and watch them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from tp_runtime.options import Options
from tp_workers.link import Endpoint


class Launcher(Protocol):
    """Runs one tensor-parallel group."""

    device: str  # "cpu" or "cuda"
    host: str | None  # how other machines reach the driver, if a rank may be on one
    replaces_ranks: bool  # whether `start` may follow a failure

    def start(self, endpoint: Endpoint, died: Callable[[int, str], None], check: Callable[[], None]) -> None:
        """Start every rank. `died(rank, cause)` may be called from any thread, and `check` may raise to give up."""

    def stop(self) -> None:
        """End the ranks, whatever they are doing."""

    def close(self) -> None:
        """Give back what the launcher holds."""


def make_launcher(options: Options) -> Launcher:
    from tp_runtime.launchers.ray_actors import RayLauncher

    return RayLauncher(options)
