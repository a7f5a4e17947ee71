"""Limits on how many connections there are, and on how long one may do nothing."""

from __future__ import annotations

import asyncio
import contextlib
import resource
import time
from collections.abc import Iterator
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

IDLE_SECONDS = 75  # longer than clients and load balancers keep idle connections, so that they close first
STALL_SECONDS = 300  # for a body to arrive, and for a client to take more of its reply
_MIN_LIMIT = 32768


def connection_limit(max_queue: int) -> int:
    """A quarter of the process's files are left for the ranks' sockets and the adapters."""
    files, wanted = resource.getrlimit(resource.RLIMIT_NOFILE)[0], max(_MIN_LIMIT, 8 * max_queue)
    return wanted if files == resource.RLIM_INFINITY else min(wanted, files * 3 // 4)


class Connections:
    """A connection is idle unless it carries a request with a valid key. Bytes that trickle in do not change that.

    At the limit, a new connection closes the one that has been idle longest, so idle ones keep nobody out.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._num_requests: dict[asyncio.Transport, int] = {}  # a pipelined one may begin as the last is ending
        self._idle_since: dict[asyncio.Transport, float] = {}  # oldest first
        self._stalled_since: dict[asyncio.Transport, float] = {}

    def __len__(self) -> int:
        return len(self._num_requests)

    def protocol(self) -> type[asyncio.Protocol]:
        """uvicorn's, which also reports here and gives each request its transport as `state["transport"]`."""
        connections = self

        class Protocol(H11Protocol):  # h11 limits the size of the headers
            def connection_made(self, transport: Any) -> None:
                super().connection_made(transport)
                self.app_state = {"transport": transport}
                connections._opened(transport)

            def connection_lost(self, error: Exception | None) -> None:
                connections._forget(self.transport)
                super().connection_lost(error)

            def pause_writing(self) -> None:
                connections._stalled_since[self.transport] = time.monotonic()
                super().pause_writing()

            def resume_writing(self) -> None:
                connections._stalled_since.pop(self.transport, None)
                super().resume_writing()

        return Protocol

    @contextlib.contextmanager
    def in_use(self, transport: asyncio.Transport) -> Iterator[None]:
        self.count_requests(transport, 1)
        try:
            yield
        finally:
            self.count_requests(transport, -1)

    def count_requests(self, transport: asyncio.Transport, change: int) -> None:
        """Whatever the change, an idle connection's time starts again."""
        if transport in self._num_requests:
            self._num_requests[transport] += change
            self._idle_since.pop(transport, None)
            if not self._num_requests[transport]:
                self._idle_since[transport] = time.monotonic()

    def close_overdue(self) -> None:
        now = time.monotonic()
        overdue = [transport for transport, since in self._stalled_since.items() if now - since > STALL_SECONDS]
        for transport, since in self._idle_since.items():
            if now - since > (STALL_SECONDS if transport.get_write_buffer_size() else IDLE_SECONDS):
                overdue.append(transport)
        for transport in overdue:
            self._close(transport)

    def _opened(self, transport: asyncio.Transport) -> None:
        self._num_requests[transport], self._idle_since[transport] = 0, time.monotonic()
        if len(self) > self.limit:
            self._close(next(iter(self._idle_since)))

    def _close(self, transport: asyncio.Transport) -> None:
        self._forget(transport)
        transport.abort()

    def _forget(self, transport: asyncio.Transport) -> None:
        for table in (self._num_requests, self._idle_since, self._stalled_since):
            table.pop(transport, None)
