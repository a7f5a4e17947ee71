"""Names a process so that it cannot be mistaken for one on another machine, or for a later one with its pid."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil

_EXIT_TIMEOUT = 30.0  # seconds; a GPU driver can take several to give back a large process's memory


def machine() -> str:
    """Equal for processes that see the same pids and files, and have the same rights to them."""
    try:
        spaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "mnt")]
        return " ".join([Path("/proc/sys/kernel/random/boot_id").read_text().strip(), *spaces, str(os.getuid())])
    except OSError:
        return f"{socket.gethostname()} {os.getuid()}"


@dataclass(frozen=True)
class Process:
    machine: str
    pid: int
    created: float

    @classmethod
    def current(cls) -> Process:
        return cls(machine(), os.getpid(), psutil.Process().create_time())


def kill_local(processes: Iterable[Process]) -> None:
    """Kill those that are on this machine, even stopped or hung, and wait until their memory is free."""
    killed = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if (
                process.machine == machine()
                and abs((found := psutil.Process(process.pid)).create_time() - process.created) < 2
            ):
                found.kill()
                killed.append(found)
    deadline = time.monotonic() + _EXIT_TIMEOUT
    while any(map(_holds_memory, killed)) and time.monotonic() < deadline:
        time.sleep(0.01)


def _holds_memory(process: psutil.Process) -> bool:
    try:
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error:
        return False
