"""Forks Ray's workers from one process that has imported torch and Ray, which is most of what a CPU rank costs.

Each rank is still a Ray actor in a new process. The raylet runs this file in place of Ray's `default_worker.py`, and it
hands its arguments and environment to the server. Tests that run a command or a cluster start their ranks from nothing.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
from multiprocessing.connection import Client, Connection, wait

_ADDRESS = "TP_TEST_FORKSERVER"


@contextlib.contextmanager
def forked_workers(*modules):
    """For a Ray that starts within this block. The server imports `modules` too."""
    import inspect
    import subprocess
    import tempfile
    from pathlib import Path
    from unittest import mock

    from ray._private import services

    start_raylet = services.start_raylet

    def start_raylet_with_this_file(*arguments, **named):
        call = inspect.signature(start_raylet).bind(*arguments, **named)
        call.arguments["worker_path"] = __file__
        return start_raylet(*call.args, **call.kwargs)

    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/socket")
        listener.listen()
        command = [sys.executable, "-c", f"from {__name__} import serve; serve({listener.fileno()}, {modules})"]
        with (
            subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], cwd=Path(__file__).parents[2]
            ),
            mock.patch.object(services, "start_raylet", start_raylet_with_this_file),
        ):
            os.environ[_ADDRESS] = listener.getsockname()
            yield


def serve(descriptor, modules):
    """Runs until its stdin closes."""
    import gc
    import importlib
    import runpy

    listener = socket.socket(fileno=descriptor)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the workers
    gc.disable()
    while wait([listener, sys.stdin]) == [listener]:
        client = Connection(listener.accept()[0].detach())
        try:
            sys.argv[1:], environment, folder = client.recv()
        except (EOFError, OSError):
            continue  # the raylet has killed it
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        # Only now, since Ray and Triton read the environment when they are imported.
        for module in ("tp_workers.actor", *modules):
            importlib.import_module(module)
        gc.freeze()
        if not os.fork():
            gc.enable()
            listener.close()
            os.setsid()  # the raylet kills a worker's whole process group
            os.chdir(folder)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            threading.Thread(target=_exit_with, args=(client,), daemon=True).start()
            runpy.run_module("ray._private.workers.default_worker", run_name="__main__")
            return
        client.close()
    os._exit(0)  # unloading torch takes a second


def _exit_with(peer):
    """The worker and the process that the raylet started for it end together."""
    peer.poll(None)
    os._exit(0)


if __name__ == "__main__":
    worker = Client(os.environ[_ADDRESS])
    worker.send((sys.argv[1:], dict(os.environ), os.getcwd()))
    _exit_with(worker)
