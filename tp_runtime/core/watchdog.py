"""Tells ranks that hang from ranks that have nothing to do."""

from __future__ import annotations

import time

POLL_INTERVAL = 0.5  # seconds for which the engine core waits for a reply at a time
HEARTBEAT_TIMEOUT = 10.0  # seconds after which a rank that sends no heartbeat counts as stopped


class Watchdog:
    """Counts seconds, leaving out those in which the driver was suspended."""

    def __init__(self) -> None:
        self._silent_for = 0.0  # while a reply was due
        self._unheard_for = 0.0  # since every rank was last heard, busy or not
        self._idle_for = self.longest_idle = 0.0
        self._last = time.monotonic()

    @property
    def hears_heartbeats(self) -> bool:
        return self._unheard_for <= HEARTBEAT_TIMEOUT

    def has_expired(self, timeout: float) -> bool:
        return self._silent_for > timeout or self._unheard_for > max(timeout, HEARTBEAT_TIMEOUT)

    def update(self, expected_reply: bool, got_reply: bool, last_heard_from_all: float) -> None:
        """Call after each wait."""
        before, self._last = self._last, time.monotonic()
        elapsed = min(self._last - before, 2 * POLL_INTERVAL)
        self._silent_for = self._silent_for + elapsed if expected_reply and not got_reply else 0
        self._unheard_for = min(self._unheard_for + elapsed, self._last - last_heard_from_all)
        self._idle_for = 0 if expected_reply or not self.hears_heartbeats else self._idle_for + elapsed
        self.longest_idle = max(self.longest_idle, self._idle_for)
