"""Identifies, kills and cleans up after processes. The janitor runs this file, so it imports nothing of ours."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import astuple, dataclass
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
    """It cannot be mistaken for a process on another machine, or for a later one with its pid."""

    machine: str
    pid: int
    created: float

    @classmethod
    def local(cls, pid: int | None = None) -> Process:
        """By default, this one."""
        found = psutil.Process(pid)
        return cls(machine(), found.pid, found.create_time())

    def is_running(self) -> bool:
        """Whether it still holds its memory. Its pid must mean the same here."""
        try:
            found = psutil.Process(self.pid)
            alive = found.status() != psutil.STATUS_ZOMBIE or found.num_threads() > 1
            return alive and abs(found.create_time() - self.created) < 2
        except psutil.Error:
            return False


def kill_local(processes: Iterable[Process]) -> None:
    """Kill those that are on this machine, even stopped or hung, and wait until their memory is free."""
    killed = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process.machine == machine() and process.is_running():
                psutil.Process(process.pid).kill()
                killed.append(process)
    deadline = time.monotonic() + _EXIT_TIMEOUT
    while any(process.is_running() for process in killed) and time.monotonic() < deadline:
        time.sleep(0.01)


def num_threads(omp_num_threads: str | None, node_cores: int, ranks: int) -> int:
    """A rank's share of the node's cores, unless the user's OMP_NUM_THREADS starts with a positive number."""
    if match := re.match(r"\s*0*([1-9][0-9]{0,3})\s*(,|$)", omp_num_threads or ""):
        return int(match[1])
    return max(1, min(len(os.sched_getaffinity(0)), node_cores // ranks))


def restore_folder(folder: Path) -> None:
    """Make a private temporary folder again, if a cleaner of old files has removed it."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    folder.mkdir(0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise PermissionError(f"{folder} was removed, and another user has taken its name")


class Janitor:
    """A temporary `folder`, and a small process that removes it and kills what it was told of.

    That happens at `close`, or when this process ends, even by SIGKILL.
    """

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="tp-runtime-"))
        command = [sys.executable, "-P", __file__, str(self.folder)]
        pipe = subprocess.PIPE  # its stdout closes when it has finished
        self._child = subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0, start_new_session=True)

    def watch(self, process: Process) -> None:
        self._tell(json.dumps(astuple(process)))

    def close(self) -> None:
        self._tell("")  # the end of the pipe would not do, since a forked child may hold it open
        self._child.communicate()
        shutil.rmtree(self.folder, ignore_errors=True)  # in case it was killed

    def _tell(self, line: str) -> None:
        assert self._child.stdin is not None
        with contextlib.suppress(OSError, ValueError):
            self._child.stdin.write(f"{line}\n".encode())


if __name__ == "__main__":  # the janitor
    if os.fork():  # a Ray worker kills its own children as it ends, but not theirs
        os._exit(0)
    with contextlib.suppress(OSError):  # systemd-tmpfiles leaves a locked folder alone
        fcntl.flock(os.open(sys.argv[1], os.O_RDONLY), fcntl.LOCK_SH)
    kill_local([Process(*json.loads(line)) for line in itertools.takewhile(str.strip, sys.stdin)])
    shutil.rmtree(sys.argv[1], ignore_errors=True)
