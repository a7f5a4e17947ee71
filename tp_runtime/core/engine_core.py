"""The thread that owns every request of one group: schedule, send, acknowledge, and replace ranks that fail."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path

from tp_plugins.errors import RankError, TpRuntimeError
from tp_runtime.core.listeners import Guarded, Probe
from tp_runtime.core.quarantine import Quarantine
from tp_runtime.core.request import Request
from tp_runtime.core.scheduler import Scheduler
from tp_runtime.executor import Executor
from tp_runtime.executor.launchers import Launcher
from tp_runtime.executor.transport import Wakeup
from tp_runtime.loader.executor_config import ExecutorConfig
from tp_runtime.logger import log
from tp_runtime.options import Options
from tp_workers.protocol.messages import ModelRunnerOutput

_POLL = 0.5  # seconds
_SETTLED = 60.0  # seconds after which idle ranks count as having recovered


class _Closed(Exception):
    pass


class EngineCore:
    """Other threads hand it work through `submit`, `cancel` and `call`, once `started` has its result.

    When it gives up, it offers its requests to `hand_over`, which raises if nobody can take them.
    """

    executor: Executor
    scheduler: Scheduler

    def __init__(
        self, launcher: Launcher, executor_config: ExecutorConfig, options: Options, folder: Path, index: int,
        hand_over: Callable[[Sequence[Request]], None],
    ) -> None:  # fmt: skip
        self._launcher, self._executor_config, self._options, self._folder = launcher, executor_config, options, folder
        self._first_rank, self._hand_over = index * len(executor_config.ranks), hand_over
        self._max_restarts = options.max_restarts if launcher.replaces_ranks else 0
        self._quarantine = Quarantine(self._max_restarts, executor_config.limits.sequences)
        self._wakeup = Wakeup()
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._requests: set[Request] = set()  # submitted here and not yet ended
        self._closing = False
        self._failures = 0  # restarts since the last token
        self.started: Future[None] = Future()
        self.ended: TpRuntimeError | None = None
        self.restarts = 0
        self.healthy = False
        self._thread = threading.Thread(target=self._run, name="tp-runtime coordinator", daemon=True)
        self._thread.start()

    @property
    def load(self) -> int:
        return len(self._requests)

    def submit(self, requests: Sequence[Request]) -> None:
        """The requests join the queue together."""

        def add() -> None:
            for request in requests:
                Guarded.watch(request, self._requests.discard)
                self._quarantine.hold(request)

        with self._lock:
            self._enqueue(add)
            self._requests.update(requests)
        self._wakeup.set()

    def cancel(self, requests: Sequence[Request]) -> None:
        """End those of the requests that are here."""

        def end() -> None:
            for request in requests:
                self._fail(request, TpRuntimeError("the request was cancelled"))

        with self._lock:
            if not self.ended:
                self._enqueue(end)
        self._wakeup.set()

    def call(self, function: Callable[[], None]) -> None:
        """Run a function on the engine core's thread, between steps."""
        with self._lock:
            self._enqueue(function)
        self._wakeup.set()

    def close(self) -> None:
        self._closing = True
        self._wakeup.set()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _enqueue(self, function: Callable[[], None]) -> None:
        if self.ended:
            raise type(self.ended)(*self.ended.args)
        self._calls.put(function)

    def _run_calls(self) -> None:
        while not self._calls.empty():
            with self._lock:  # `submit` has finished its accounts
                function = self._calls.get()
            function()
            self._admit()  # so that the next call finds a submitted request in the scheduler

    def _admit(self) -> None:
        if self.healthy:
            for request in self._quarantine.release():
                self.scheduler.add_request(request)

    def _fail(self, request: Request, error: TpRuntimeError) -> None:
        if request in self._quarantine.held:
            del self._quarantine.held[request]
            _fail_unscheduled(request, error)
        elif request in self._requests:
            self.scheduler.finish_request(request, error)

    def _check_open(self) -> None:
        if self._closing:
            raise _Closed

    def _run(self) -> None:
        try:
            self._start_ranks(least_blocks=1)
        except BaseException as error:
            self._wakeup.close()
            return self.started.set_exception(error)
        self.started.set_result(None)
        try:
            while True:
                try:
                    self._serve()
                except TpRuntimeError as error:
                    self._recover(error)
        except _Closed:
            self._end(TpRuntimeError("the runtime is closed"))
        except TpRuntimeError as error:
            self._end(error)
        except Exception as error:
            log.exception("The coordinator failed")
            self._end(TpRuntimeError(f"the coordinator failed: {error!r}"))

    def _start_ranks(self, least_blocks: int) -> None:
        executor = Executor(
            self._launcher, len(self._executor_config.ranks), self._folder, self._wakeup, self._first_rank
        )
        try:
            executor.start(self._executor_config, self._options, self._check_open, least_blocks)
        except BaseException:
            executor.close()
            raise
        self.executor, self.scheduler = (
            executor,
            Scheduler(self._executor_config, self._options, executor.blocks, executor.send),
        )
        self.healthy = True

    def _serve(self, probe: Request | None = None) -> None:
        """Run until the ranks fail or, given a probe, run that request alone."""
        executor, scheduler = self.executor, self.scheduler
        silence, idleness = 0.0, 0.0
        while not (probe and probe.ended):
            self._check_open()
            if not probe:
                self._admit()
                self._run_calls()
            while step := scheduler.schedule():
                executor.send(step)
            busy, began, heard = scheduler.expects_reply, time.monotonic(), False
            for rank, reply in executor.receive(_POLL):
                heard = True
                scheduler.update_from_output(rank, reply)
                if isinstance(reply, ModelRunnerOutput) and reply.tokens:
                    self._failures = 0
            waited = min(time.monotonic() - began, 2 * _POLL)  # time in which the driver was suspended does not count
            silence, idleness = silence + waited if busy and not heard else 0, 0 if busy else idleness + waited
            if silence > (timeout := self._options.step_timeout):
                raise RankError(f"{executor.unresponsive()} hung: no reply within step_timeout={timeout:g} s")
            if idleness > _SETTLED:
                self._failures = 0

    def _recover(self, cause: TpRuntimeError) -> None:
        culprit = self._lose_ranks()
        if culprit and self._max_restarts:
            # It must not use up the restarts of the others. Whether the ranks are sound without it is tested below.
            self._failures = min(self._failures, self._max_restarts - 1)
        latest = ""
        while self._failures < self._max_restarts:
            self._failures += 1
            self.restarts += 1
            log.warning("Replacing the ranks, because %s", cause)
            try:
                self._start_ranks(self.executor.blocks)
                if culprit:
                    self._probe()
                    self._fail(culprit, RankError(f"this request ends the ranks, even when it runs alone: {cause}"))
                return
            except TpRuntimeError as error:
                self.healthy = False
                self.executor.close()
                log.warning("The new ranks failed: %s", error)
                latest = f"; the last new ranks failed too: {error}"
        raise RankError(f"gave up after {self._failures} restarts: {cause}{latest}") if self._failures else cause

    def _lose_ranks(self) -> Request | None:
        """End the ranks and take back their requests. Gives the request that is to blame, if that is known."""
        self.healthy = False
        self.executor.close()
        unfinished = self.scheduler.unfinished()
        for request in unfinished:
            request.forget_unacknowledged()
        return self._quarantine.ranks_lost(unfinished)

    def _probe(self) -> None:
        probe = Probe().request
        self.scheduler.add_request(probe)
        self._serve(probe)

    def _end(self, error: TpRuntimeError) -> None:
        with self._lock:
            self.ended = error
        try:
            if self.healthy:
                self._lose_ranks()
            self._run_calls()
        finally:
            self.healthy = False
            self._wakeup.close()
            self._give_away(error)

    def _give_away(self, error: TpRuntimeError) -> None:
        requests = list(self._quarantine.held | dict.fromkeys(self._requests))
        self._quarantine.held.clear()
        self._requests.clear()
        try:
            self._hand_over(requests)
        except TpRuntimeError:
            for request in requests:
                _fail_unscheduled(request, error)


def _fail_unscheduled(request: Request, error: TpRuntimeError) -> None:
    if not request.ended:
        request.ended, request.adapter = True, None
        request.listener.failed(error)
