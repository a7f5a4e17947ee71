"""Processes that compile kernels into Triton's cache on disk. A quarter of that work holds the GIL.

Run as a program, this imports torch and Triton once, and forks a worker for each socket that it is given.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import json
import multiprocessing
import os
import queue
import subprocess
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import triton
from triton.compiler import ASTSource
from triton.runtime.cache import triton_key
from triton.runtime.jit import JITCallable

_rehashed: set[int] = set()


class Variant(NamedTuple):
    """One specialisation of a kernel, in a form that can be pickled."""

    module: str
    name: str
    signature: dict[str, Any]
    constants: dict[tuple[int, ...], Any]
    attributes: dict[tuple[int, ...], Any]
    options: dict[str, Any]
    target: Any

    @classmethod
    def from_hook(cls, *, fn: Any, compile: dict[str, Any], **_: Any) -> Variant:
        """From the arguments of Triton's `jit_cache_hook`."""
        _rehash(fn.jit_function)
        options = json.loads(compile["specialization_data"])["options"]
        options = {name: tuple(value) if isinstance(value, list) else value for name, value in options.items()}
        target = triton.runtime.driver.active.get_current_target()
        return cls(
            fn.module, fn.name, compile["signature"], compile["constants"], compile["configs"][0], options, target
        )

    def source(self) -> ASTSource:
        kernel = getattr(importlib.import_module(self.module), self.name)
        _rehash(kernel)
        return ASTSource(kernel, self.signature, self.constants, self.attributes)


def _rehash(function: JITCallable) -> None:
    """Hash it after all that it calls. In Triton 3.6 its key would depend on which of those had been hashed before."""
    if id(function) not in _rehashed:
        _rehashed.add(id(function))
        for value in inspect.getclosurevars(function.fn).globals.values():
            if isinstance(value, JITCallable):
                _rehash(value)
        function.hash = None
        hash(function)


class CompileWorkers:
    """They start when first needed, and end at `close` or with this process.

    multiprocessing's own pools would fork a rank that has threads and a CUDA context, or import the user's script.
    """

    def __init__(self, count: int) -> None:
        self._count, self._lock = count, threading.Lock()
        self._idle: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        self._parent: subprocess.Popen[bytes] | None = None

    def compile(self, variant: Variant) -> str | None:
        """Returns why it failed, if it did. Several threads may call this at once."""
        with self._lock:
            self._parent = self._parent or self._start()
        connection = self._idle.get()
        try:
            connection.send(variant)
            failure: str | None = connection.recv()
            return failure
        except (EOFError, OSError):
            return "its worker has died"
        finally:
            self._idle.put(connection)

    def close(self) -> None:
        if self._parent:
            for _ in range(self._count):
                self._idle.get().close()
            self._parent.wait()

    def _start(self) -> subprocess.Popen[bytes]:
        ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(self._count)), strict=True)
        sockets = [connection.fileno() for connection in theirs]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
        command = [sys.executable, "-P", "-m", __name__, *map(str, sockets)]
        parent = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, env=environment, pass_fds=sockets, start_new_session=True
        )
        for own, its in zip(ours, theirs, strict=True):
            its.close()
            self._idle.put(own)
        return parent


def _serve(connection: Connection) -> None:
    with contextlib.suppress(EOFError, OSError):
        while True:
            variant, failure = connection.recv(), None
            try:
                triton.compile(variant.source(), variant.target, variant.options)
            except Exception as error:
                failure = repr(error)
            connection.send(failure)


def _fork_workers(connections: list[Connection]) -> None:
    importlib.import_module("torch")  # as every kernel's package does
    triton_key()  # a hash of Triton's library, which takes a second
    for _ in range(len(connections)):
        with connections.pop() as connection:
            if not os.fork():
                connections.clear()  # which closes them, so that the rank sees it if one of their workers dies
                _serve(connection)
                return
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()


if __name__ == "__main__":
    _fork_workers([Connection(int(socket)) for socket in sys.argv[1:]])
    os._exit(0)  # torch takes half a second to unload
