"""Starts the ranks of one tensor-parallel group, and replaces them when they fail."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from pathlib import Path

from tp_plugins.errors import RankError, TpRuntimeError
from tp_runtime.core.rank_group import RankGroup
from tp_runtime.core.request import EngineCoreOutput, make_probe
from tp_runtime.executor import Executor
from tp_runtime.executor.launchers import Launcher
from tp_runtime.executor.transport import Wakeup
from tp_runtime.loader.executor_config import ExecutorConfig
from tp_runtime.logger import log
from tp_runtime.options import Options

FIRST_BACKOFF, MAX_BACKOFF = 5.0, 300.0  # seconds before a group that has given up is tried again
_RECOVERED_AFTER = 60.0  # seconds for which idle ranks must last to count as sound


class Closed(Exception):
    """The engine core's thread is to end."""


class Supervisor:
    """It belongs to the engine core's thread. Any thread may set `closing` and `wakeup`."""

    group: RankGroup  # the latest, even if its ranks have gone

    def __init__(
        self, launcher: Launcher, config: ExecutorConfig, options: Options, folder: Path, index: int,
        emit: Callable[[EngineCoreOutput], None],
    ) -> None:  # fmt: skip
        self._launcher, self._config, self._emit = launcher, config, emit
        self.options, self.folder, self._index = options, folder, index
        self.max_restarts = options.max_restarts if launcher.replaces_ranks else 0
        self.closing, self.wakeup = threading.Event(), Wakeup()
        self.has_ranks = False
        self.num_restarts = 0
        self._failures = 0  # restarts since the last token
        self._num_retries = 0  # since the group last served for MAX_BACKOFF
        self._retried_at = time.monotonic()

    def check_open(self) -> None:
        if self.closing.is_set():
            raise Closed

    def start(self, max_model_len: int | None) -> None:
        config, size = self._config, len(self._config.ranks)
        executor = Executor(self._launcher, size, self.folder, self.wakeup, self._index * size)
        try:
            executor.start(config, self.options, self.check_open, max_model_len)
        except BaseException:
            executor.close()
            raise
        self.group, self.has_ranks = RankGroup(executor, config, self.options, self._emit), True

    def stop(self) -> None:
        self.has_ranks = False
        self.group.executor.close()

    def replace(self, cause: TpRuntimeError, blames_request: bool) -> None:
        """Start ranks in place of those that were stopped for `cause`, or raise why it gives up."""
        if self.group.has_sampled or self.group.watchdog.longest_idle > _RECOVERED_AFTER:
            self._failures = 0
        if blames_request and self.max_restarts:
            # It must not use up the restarts of the others. The probe tests whether the ranks are sound without it.
            self._failures = min(self._failures, self.max_restarts - 1)
        latest = ""
        self._launcher.check()
        while self._failures < self.max_restarts:
            self._failures += 1
            log.warning("Replacing the ranks, because %s", cause)
            if not (error := self.restart(probe=blames_request)):
                return
            self._launcher.check()
            latest = f"; the last new ranks failed too: {error}"
        raise RankError(f"gave up after {self._failures} restarts: {cause}{latest}") if self._failures else cause

    def retry(self, cause: TpRuntimeError, is_wanted: Callable[[], bool], wait: Callable[[float], None]) -> None:
        """After it has given up, try new ranks with back-off until they answer a probe, or nobody wants them."""
        if time.monotonic() - self._retried_at > MAX_BACKOFF:
            self._num_retries = 0
        error: TpRuntimeError | None = cause
        while error:
            if not (self.max_restarts and is_wanted()) or self.closing.is_set():
                raise Closed
            seconds = min(FIRST_BACKOFF * 2 ** min(self._num_retries, 32), MAX_BACKOFF)
            log.warning("Group %d will be tried again in %g s: %s", self._index, seconds, error)
            wait(seconds)
            if self.closing.is_set() or not is_wanted():
                raise Closed
            self._num_retries += 1
            error = self.restart(probe=True)
        self._retried_at = time.monotonic()
        log.warning("Group %d serves again", self._index)

    def restart(self, probe: bool) -> TpRuntimeError | None:
        """Try new ranks once. Gives the reason if they fail."""
        self.num_restarts += 1
        try:
            self.start(self.group.executor.pool.max_model_len)
            if probe:
                self.group.scheduler.add_request(request := make_probe())
                while not request.is_finished:
                    self.check_open()
                    self.group.send_steps()
                    self.group.receive(self.options.step_timeout)
        except BaseException as error:
            self.stop()
            if not isinstance(error, TpRuntimeError):
                raise
            log.warning("The new ranks failed: %s", error)
            return error
        return None
