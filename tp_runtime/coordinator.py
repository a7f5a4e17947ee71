"""The thread that owns every request: schedule, send, acknowledge."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from tp_plugins.errors import RankError, TpRuntimeError
from tp_runtime.group import Bell, RankGroup
from tp_runtime.launchers import Launcher
from tp_runtime.options import Options
from tp_runtime.plan import Plan
from tp_runtime.progress import log
from tp_runtime.scheduling.request import Request
from tp_runtime.scheduling.scheduler import Scheduler
from tp_workers.messages import Sampled


class _Closed(TpRuntimeError):
    def __init__(self) -> None:
        super().__init__("the runtime is closed")


class Coordinator:
    """Other threads hand it work through `submit` and `cancel`. When a rank fails, it replaces all of them."""

    def __init__(self, launcher: Launcher, plan: Plan, options: Options, folder: Path) -> None:
        self._launcher, self._plan, self._options, self._folder = launcher, plan, options, folder
        self._bell = Bell()
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._ended: TpRuntimeError | None = None
        self._closing = False
        self._failures = 0  # since the last step that succeeded
        self.restarts = 0
        self.healthy = False
        try:
            self._start_ranks([])
        except BaseException:
            self._bell.close()
            raise
        self._thread = threading.Thread(target=self._run, name="tp-runtime coordinator", daemon=True)
        self._thread.start()

    def submit(self, requests: Sequence[Request]) -> None:
        """The requests join the queue together."""

        def add() -> None:
            for request in requests:
                self.scheduler.add(request)

        self.call(add)

    def cancel(self, requests: Sequence[Request]) -> None:
        def end() -> None:
            for request in requests:
                self.scheduler.end(request, TpRuntimeError("the request was cancelled"))

        with self._lock:
            if not self._ended:
                self._calls.put(end)
                self._bell.ring()

    def close(self) -> None:
        self._closing = True
        self._bell.ring()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def call(self, function: Callable[[], None]) -> None:
        """Run a function on the coordinator's thread, between steps."""
        with self._lock:
            if self._ended:
                raise type(self._ended)(*self._ended.args)
            self._calls.put(function)
            self._bell.ring()

    def _start_ranks(self, unfinished: Sequence[Request]) -> None:
        group = RankGroup(self._launcher, self._plan, self._folder, self._bell)
        try:
            group.start(self._options, self._check_open)
        except BaseException:
            group.close()
            raise
        scheduler = Scheduler(self._plan, self._options, group.blocks, group.send)
        for request in unfinished:
            request.forget_unacknowledged()
            scheduler.add(request)
        self.group, self.scheduler, self.healthy = group, scheduler, True

    def _check_open(self) -> None:
        if self._closing:
            raise _Closed

    def _run(self) -> None:
        try:
            while True:
                try:
                    self._serve()
                except _Closed:
                    raise
                except TpRuntimeError as error:
                    self._recover(error)
        except _Closed as closed:
            self._end(TpRuntimeError(*closed.args))
        except TpRuntimeError as error:
            self._end(error)
        except Exception as error:
            log.exception("The coordinator failed")
            self._end(TpRuntimeError(f"the coordinator failed: {error!r}"))

    def _serve(self) -> None:
        group, scheduler, heard = self.group, self.scheduler, time.monotonic()
        while True:
            self._check_open()
            while not self._calls.empty():
                self._calls.get()()
            while step := scheduler.schedule():
                group.send(step)
            if not scheduler.expects_reply:
                heard = time.monotonic() + 1
            for rank, reply in group.receive(1.0):
                heard = time.monotonic()
                scheduler.hear(rank, reply)
                if isinstance(reply, Sampled):
                    self._failures = 0
            if time.monotonic() - heard > self._options.step_timeout:
                raise RankError(f"the ranks hung: no reply within step_timeout={self._options.step_timeout:g} s")

    def _recover(self, cause: TpRuntimeError) -> None:
        self.healthy = False
        self.group.close()
        while self._failures < self._options.max_restarts:
            self._failures += 1
            self.restarts += 1
            log.warning("Replacing the ranks, because %s", cause)
            try:
                return self._start_ranks(self.scheduler.unfinished())
            except _Closed:
                raise
            except TpRuntimeError as error:
                log.warning("The new ranks did not start: %s", error)
        raise RankError(f"gave up after {self._failures} restarts: {cause}")

    def _end(self, error: TpRuntimeError) -> None:
        with self._lock:
            self._ended = error
        while not self._calls.empty():
            self._calls.get()()
        try:
            if self.healthy:
                self.healthy = False
                self.group.close()
        finally:
            self._bell.close()
            for request in self.scheduler.unfinished():
                request.ended = True
                request.listener.failed(error)
