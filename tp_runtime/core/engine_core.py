"""The thread that owns the requests of one tensor-parallel group: it runs the steps, and replaces ranks that fail."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Protocol

from tp_plugins.errors import RankError, TpRuntimeError
from tp_runtime.adapters.version import AdapterVersion
from tp_runtime.core.quarantine import Quarantine
from tp_runtime.core.rank_group import RankGroup
from tp_runtime.core.request import EngineCoreOutput, Request, RequestStatus
from tp_runtime.core.scheduler import Scheduler
from tp_runtime.core.stats import EngineCoreStats
from tp_runtime.executor import Executor
from tp_runtime.executor.launchers import Launcher
from tp_runtime.executor.transport import Wakeup
from tp_runtime.loader.executor_config import ExecutorConfig
from tp_runtime.logger import log
from tp_runtime.options import Options
from tp_runtime.outputs import Tier
from tp_runtime.sampling_params import SamplingParams

_RECOVERED_AFTER = 60.0  # seconds for which idle ranks must last to count as sound
FIRST_BACKOFF, _MAX_BACKOFF = 5.0, 300.0  # seconds before a group that has given up is tried again


class _Closed(Exception):
    pass


class Client(Protocol):
    """Called on the engine core's thread."""

    failed: Future[TpRuntimeError]  # every group has given up

    def put_outputs(self, outputs: list[EngineCoreOutput]) -> None: ...

    def take_over(self, requests: Sequence[Request], cause: TpRuntimeError) -> None:
        """Find another group for the requests of one that has given up, or raise."""

    def rejoin(self, core: EngineCore) -> None:
        """Clear the core's `fatal_error`, unless every group has given up."""


class EngineCore:
    """Any thread may call its public methods, once `started` has its result."""

    _group: RankGroup  # the latest, even if its ranks have gone

    def __init__(
        self, launcher: Launcher, config: ExecutorConfig, options: Options, folder: Path, index: int, client: Client
    ) -> None:
        self._launcher, self._config, self._options, self._folder = launcher, config, options, folder
        self._first_rank, self._client = index * len(config.ranks), client
        self._max_restarts = options.max_restarts if launcher.replaces_ranks else 0
        self._quarantine = Quarantine(self._max_restarts, config.limits.sequences)
        self._wakeup = Wakeup()
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._requests: set[Request] = set()  # submitted here, and not finished
        self._outputs: list[EngineCoreOutput] = []
        self._closing = threading.Event()
        self._has_ranks = False
        self._failures = 0  # restarts since the last token
        self.started: Future[None] = Future()
        self.fatal_error: TpRuntimeError | None = None  # why it has given up
        self.num_restarts = 0
        self._thread = threading.Thread(target=self._run, name="tp-runtime engine core", daemon=True)
        self._thread.start()

    @property
    def executor(self) -> Executor:
        return self._group.executor

    @property
    def scheduler(self) -> Scheduler:
        return self._group.scheduler

    @property
    def healthy(self) -> bool:
        """Whether its ranks are up, and none has stopped."""
        return self._has_ranks and not self.fatal_error and self._group.watchdog.hears_heartbeats

    @property
    def num_unfinished_requests(self) -> int:
        return len(self._requests)

    def add_requests(self, requests: Sequence[Request]) -> None:
        """The requests join the queue together."""
        with self._lock:
            self._call_locked(lambda: self._hold(requests))
            self._requests.update(requests)

    def abort_requests(self, requests: Sequence[Request]) -> None:
        """End those of the requests that are here. One that arrives later is known by its `abort_requested`."""
        with self._lock, contextlib.suppress(TpRuntimeError):
            self._call_locked(lambda: self._abort(requests))

    def load_adapter(self, version: AdapterVersion) -> None:
        """Bring an adapter to the ranks with a request for one token, which waits its turn like any other."""
        request, last = _probe(version), Future[EngineCoreOutput]()
        request.on_output = last.set_result
        self.add_requests([request])
        if error := last.result().error:
            raise error

    def retire_adapter(self, version: AdapterVersion) -> None:
        """Free what a retired version holds on the ranks, once no request wants it."""
        with self._lock, contextlib.suppress(TpRuntimeError):  # the ranks are gone, and their memory with them
            self._call_locked(lambda: self.scheduler.retire_adapter(version) if self._has_ranks else None)

    def adapter_tier(self, version: AdapterVersion) -> Tier:
        return self.scheduler.adapter_manager.tier(version)

    def requests_using(self, version: AdapterVersion) -> list[Request]:
        demand = list(self.scheduler.adapter_manager.demand.get(version, ()))
        return [request for request in demand if not request.is_finished]

    def barrier(self) -> threading.Event:
        """It is set when the engine core has done what it was asked before now."""
        reached = threading.Event()
        try:
            with self._lock:
                self._call_locked(reached.set)
        except TpRuntimeError:
            reached.set()
        return reached

    def stats(self) -> EngineCoreStats:
        return self._group.stats(self.healthy, self.num_unfinished_requests, self.num_restarts)

    def close(self) -> None:
        self._closing.set()
        self._wakeup.set()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    # The step. Everything from here on runs on the engine core's thread, except `_call_locked`.

    def _run_busy_loop(self, probe: Request | None = None) -> None:
        """Run until the ranks fail or, given a probe, run that request alone."""
        group = self._group
        while not (probe and probe.is_finished):
            self._check_open()
            if not probe:
                self._process_calls()
            group.send_steps()
            self._flush_outputs()  # only now, so that the ranks never wait for the frontend
            group.receive(self._options.step_timeout)

    def _emit(self, output: EngineCoreOutput) -> None:
        self._outputs.append(output)
        if output.finish_reason or output.error:
            self._requests.discard(output.request)

    def _flush_outputs(self) -> None:
        if self._outputs:
            outputs, self._outputs = self._outputs, []
            self._client.put_outputs(outputs)

    # Calls from other threads, which run between steps.

    def _call_locked(self, function: Callable[[], None]) -> None:
        if self.fatal_error:
            raise type(self.fatal_error)(*self.fatal_error.args)
        self._calls.put(function)
        self._wakeup.set()

    def _process_calls(self) -> None:
        self._release_held()
        while not self._calls.empty():
            with self._lock:  # `add_requests` has finished its accounts
                function = self._calls.get()
            function()
            self._release_held()  # so that the next call finds an added request in the scheduler

    def _hold(self, requests: Sequence[Request]) -> None:
        for request in requests:
            request.status = RequestStatus.HELD
            self._quarantine.hold(request)
        self._abort([request for request in requests if request.abort_requested])

    def _release_held(self) -> None:
        if self._has_ranks:
            for request in self._quarantine.release():
                self.scheduler.add_request(request)

    def _abort(self, requests: Sequence[Request]) -> None:
        for request in requests:
            if request in self._requests and request.status is not RequestStatus.NEW:
                self._fail(request, TpRuntimeError("the request was cancelled"))

    def _fail(self, request: Request, error: TpRuntimeError) -> None:
        if request.status in (RequestStatus.WAITING, RequestStatus.RUNNING):
            self.scheduler.finish_request(request, error)
        elif not request.is_finished:
            self._quarantine.held.pop(request, None)
            request.finish()
            self._emit(EngineCoreOutput(request, error=error))

    def _check_open(self) -> None:
        if self._closing.is_set():
            raise _Closed

    # Start, recovery and the end.

    def _run(self) -> None:
        try:
            self._start_ranks(self._options.max_model_len)
        except BaseException as error:
            self._wakeup.close()
            return self.started.set_exception(error)
        self.started.set_result(None)
        with contextlib.closing(self._wakeup), contextlib.suppress(_Closed):
            backoff = FIRST_BACKOFF
            while True:
                began = time.monotonic()
                self._shut_down(self._serve())
                if time.monotonic() - began > _MAX_BACKOFF:
                    backoff = FIRST_BACKOFF
                while self.fatal_error:
                    self._retry_after(backoff)
                    backoff = min(2 * backoff, _MAX_BACKOFF)

    def _serve(self) -> TpRuntimeError:
        """Gives the reason why it stopped."""
        try:
            while True:
                try:
                    self._run_busy_loop()
                except TpRuntimeError as error:
                    self._recover(error)
        except _Closed:
            return TpRuntimeError("the runtime is closed")
        except TpRuntimeError as error:
            return error
        except Exception as error:
            log.exception("The engine core failed")
            return TpRuntimeError(f"the engine core failed: {error!r}")

    def _start_ranks(self, max_model_len: int | None) -> None:
        config, options = self._config, self._options
        executor = Executor(self._launcher, len(config.ranks), self._folder, self._wakeup, self._first_rank)
        try:
            executor.start(config, options, self._check_open, max_model_len)
        except BaseException:
            executor.close()
            raise
        self._group, self._has_ranks = RankGroup(executor, config, options, self._emit), True

    def _restart_ranks(self, probe: bool) -> None:
        self.num_restarts += 1
        try:
            self._start_ranks(self.executor.pool.max_model_len)
            if probe:
                self.scheduler.add_request(request := _probe())
                self._run_busy_loop(request)
        except BaseException:
            self._has_ranks = False
            self.executor.close()
            raise

    def _recover(self, cause: TpRuntimeError) -> None:
        if self._group.has_sampled or self._group.watchdog.longest_idle > _RECOVERED_AFTER:
            self._failures = 0
        culprit = self._stop_ranks()
        if culprit and self._max_restarts:
            # It must not use up the restarts of the others. Whether the ranks are sound without it is tested below.
            self._failures = min(self._failures, self._max_restarts - 1)
        latest = ""
        self._launcher.check()
        while self._failures < self._max_restarts:
            self._failures += 1
            log.warning("Replacing the ranks, because %s", cause)
            try:
                self._restart_ranks(probe=bool(culprit))
            except TpRuntimeError as error:
                self._launcher.check()
                log.warning("The new ranks failed: %s", error)
                latest = f"; the last new ranks failed too: {error}"
                continue
            if culprit:
                self._fail(culprit, RankError(f"this request ends the ranks, even when it runs alone: {cause}"))
            return
        raise RankError(f"gave up after {self._failures} restarts: {cause}{latest}") if self._failures else cause

    def _retry_after(self, seconds: float) -> None:
        """Try new ranks for a group that has given up, while another group serves."""
        if self._closing.is_set() or self._client.failed.done() or not self._max_restarts:
            raise _Closed
        log.warning("The group of rank %d is down, and will be tried again in %g s", self._first_rank, seconds)
        if self._closing.wait(seconds) or self._client.failed.done():
            raise _Closed
        try:
            self._restart_ranks(probe=True)
        except TpRuntimeError as error:
            return log.warning("The new ranks failed: %s", error)
        self._client.rejoin(self)
        if self.fatal_error:
            self._stop_ranks()
        else:
            log.warning("The group of rank %d serves again", self._first_rank)

    def _stop_ranks(self) -> Request | None:
        """End the ranks and take back their requests. Gives the request that is to blame, if that is known."""
        self._has_ranks = False
        self._flush_outputs()
        self.executor.close()
        unfinished = self.scheduler.unfinished_requests()
        for request in unfinished:
            request.reset_for_replay()
        return self._quarantine.ranks_lost(unfinished)

    def _shut_down(self, error: TpRuntimeError) -> None:
        with self._lock:
            self.fatal_error = error
        if not self._closing.is_set():
            log.warning("The group of rank %d has given up: %s", self._first_rank, error)
        try:
            if self._has_ranks:
                self._stop_ranks()
            self._process_calls()
        finally:
            self._has_ranks = False
            self._hand_over(error)

    def _hand_over(self, error: TpRuntimeError) -> None:
        self._flush_outputs()  # before those of another group
        requests = [one for one in self._quarantine.held | dict.fromkeys(self._requests) if not one.is_finished]
        self._quarantine.held.clear()
        self._requests.clear()
        for request in requests:
            request.status = RequestStatus.NEW
        try:
            self._client.take_over(requests, error)
        except TpRuntimeError:
            for request in requests:
                self._fail(request, error)
            self._flush_outputs()


def _probe(adapter: AdapterVersion | None = None) -> Request:
    """A request for one token, which shows that the ranks can run."""
    return Request([0], SamplingParams(max_tokens=1, temperature=0), adapter, max_num_tokens=2)
