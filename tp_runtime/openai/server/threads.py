"""Runs blocking work off the event loop, so that no tenant's work waits behind another's backlog."""

from __future__ import annotations

import asyncio
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from tp_runtime.core.tenant import Tenant

_Result = TypeVar("_Result")
_MAX_THREADS = 16  # more would only take the GIL from the engine core


class TenantThreads:
    """A pool of which one tenant has at most `each` threads.

    For work that keeps the GIL, a tenant's turn lasts beyond its job, by `rest` times the CPU time that the job took.
    """

    def __init__(self, purpose: str, each: int, rest: float = 0) -> None:
        self._pool = ThreadPoolExecutor(_MAX_THREADS, f"tp-runtime {purpose}")
        self._each, self._rest = each, rest
        self._turns: weakref.WeakValueDictionary[str, asyncio.Semaphore] = weakref.WeakValueDictionary()

    async def run(self, tenant: Tenant, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """A job that has its turn keeps it even if this is cancelled, or a client could gain threads by leaving."""
        loop, seconds = asyncio.get_running_loop(), 0.0

        def timed() -> _Result:
            nonlocal seconds
            start = time.thread_time()
            try:
                return function(*arguments)
            finally:
                seconds = time.thread_time() - start

        def end_turn(job: asyncio.Future[_Result]) -> None:
            job.exception()  # its caller may have left, and asyncio would log a text that may quote a prompt
            loop.call_later(self._rest * seconds, turn.release)

        turn = self._turns.setdefault(tenant.name, asyncio.Semaphore(self._each))
        await turn.acquire()
        job = loop.run_in_executor(self._pool, timed)
        job.add_done_callback(end_turn)
        await asyncio.wait([job])
        return job.result()
