"""Carries tokens from the output thread to the event loop."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from typing import Any

_GATHER_SECONDS = 0.001


class Mailbox:
    """Wakes the loop once for a step, not once for each of its tokens.

    The loop waits a moment before it reads, or it would take the GIL from that thread after the step's first token.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._calls: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._due = False

    def post(self, function: Callable[..., None], *arguments: Any) -> None:
        """From any thread. The loop makes the calls in order."""
        self._calls.append((function, arguments))
        if not self._due:
            self._due = True
            with contextlib.suppress(RuntimeError):  # the loop has closed, and nobody is listening
                self._loop.call_soon_threadsafe(self._loop.call_later, _GATHER_SECONDS, self._read)

    def _read(self) -> None:
        self._due = False
        for _ in range(len(self._calls)):
            function, arguments = self._calls.popleft()
            function(*arguments)
