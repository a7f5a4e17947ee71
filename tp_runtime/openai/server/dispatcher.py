"""Carries tokens from the output thread to the event loop."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from typing import Any

_GATHER_SECONDS = 0.001


class LoopDispatcher:
    """Wakes the loop once for a step, not once for each of its tokens.

    The loop waits a moment before it runs them, or it would take the GIL from the output thread mid-step.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._callbacks: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._scheduled = False

    def call_soon(self, function: Callable[..., None], *arguments: Any) -> None:
        """From any thread. The loop runs the callbacks in order."""
        self._callbacks.append((function, arguments))
        if not self._scheduled:
            self._scheduled = True
            with contextlib.suppress(RuntimeError):  # the loop has closed, and nobody is listening
                self._loop.call_soon_threadsafe(self._loop.call_later, _GATHER_SECONDS, self._run_callbacks)

    def _run_callbacks(self) -> None:
        self._scheduled = False
        for _ in range(len(self._callbacks)):
            function, arguments = self._callbacks.popleft()
            function(*arguments)
