"""Ties ranks and temporary folders to the object that owns them."""

from __future__ import annotations

import atexit
import functools
import os
import queue
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack

from tp_runtime.logger import log


def close_with(owner: object, resources: ExitStack) -> Callable[[], None]:
    """Gives a function that closes `resources`. It is also called when `owner` is collected, and at exit.

    Nothing in `resources` may refer to `owner`. A second caller waits for the first.
    """
    lock, pid = threading.RLock(), os.getpid()

    def close() -> None:
        if os.getpid() == pid:  # a forked child does not own its parent's ranks
            with lock:
                finalizer.detach()
                resources.close()
                atexit.unregister(close)

    # A finalizer runs on any thread, even one that `close` joins or whose lock it needs. A `SimpleQueue` is safe there.
    finalizer = weakref.finalize(owner, _closer(pid).put, close)
    finalizer.atexit = False
    atexit.register(close)
    return close


def wait_for_dropped() -> None:
    """Wait until the owners that have been collected have given back their GPUs."""
    reached = threading.Event()
    _closer(os.getpid()).put(reached.set)
    reached.wait()


@functools.cache
def _closer(pid: int) -> queue.SimpleQueue[Callable[[], None]]:
    """The queue of a thread that calls what it is given. Threads do not survive a fork, so each process has its own."""
    calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def run() -> None:
        while True:
            try:
                calls.get()()
            except Exception:
                log.exception("The ranks of a dropped model could not be closed")

    threading.Thread(target=run, name="tp-runtime closer", daemon=True).start()
    return calls
