"""`tp-runtime` in a process of its own."""

import contextlib
import os
import subprocess
import sys

import psutil


@contextlib.contextmanager
def command_running(arguments, log, **environment):
    """Whatever is left of it at the end is killed."""
    with log.open("a") as file:
        command = [sys.executable, "-m", "tp_runtime", *map(str, arguments)]
        process = psutil.Popen(
            command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=os.environ | environment
        )
    try:
        yield process
    finally:
        for victim in [*process.children(recursive=True), process] if process.poll() is None else []:
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.kill()
        process.wait()


def survivors(processes):
    alive = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def ranks_of(process):
    return [child for child in survivors(process.children(recursive=True)) if "RankActor" in " ".join(child.cmdline())]
