"""Tells ranks that hang from ranks that have nothing to do."""

from __future__ import annotations

import time

POLL_INTERVAL = 0.5  # seconds for which the engine core waits for a reply at a time


class Watchdog:
    """Counts seconds, leaving out those in which the driver was suspended."""

    def __init__(self) -> None:
        self.silent_for = 0.0  # while a reply was due
        self.idle_for = 0.0
        self._last = time.monotonic()

    def update(self, expected_reply: bool, got_reply: bool) -> None:
        """Call after each wait."""
        before, self._last = self._last, time.monotonic()
        elapsed = min(self._last - before, 2 * POLL_INTERVAL)
        self.silent_for = self.silent_for + elapsed if expected_reply and not got_reply else 0
        self.idle_for = 0 if expected_reply else self.idle_for + elapsed
