"""The thread that owns the requests of one tensor-parallel group: it runs the steps, and replays them on new ranks."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import Protocol

from tp_plugins.errors import RankError, TpRuntimeError
from tp_runtime.adapters.version import AdapterVersion
from tp_runtime.core.quarantine import Quarantine
from tp_runtime.core.request import EngineCoreOutput, Request, RequestStatus, make_probe
from tp_runtime.core.scheduler import Scheduler
from tp_runtime.core.sleeper import Order, Sleeper
from tp_runtime.core.stats import EngineCoreStats
from tp_runtime.core.supervisor import Closed, Supervisor
from tp_runtime.executor import Executor
from tp_runtime.executor.launchers import Launcher
from tp_runtime.loader.executor_config import ExecutorConfig
from tp_runtime.logger import log
from tp_runtime.options import Options
from tp_runtime.outputs import Tier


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

    def __init__(
        self, launcher: Launcher, config: ExecutorConfig, options: Options, folder: Path, index: int, client: Client
    ) -> None:
        self._client, self._supervisor = client, Supervisor(launcher, config, options, folder, index, self._emit)
        self._quarantine = Quarantine(self._supervisor.max_restarts, config.max_num_seqs)
        self._sleeper = Sleeper(self._supervisor, self._process_calls)
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._requests: set[Request] = set()  # submitted here, and not finished
        self._outputs: list[EngineCoreOutput] = []
        self.started: Future[None] = Future()
        self._ended: Future[None] = Future()
        self.fatal_error: TpRuntimeError | None = None  # why it has given up
        self._thread = threading.Thread(target=self._run, name="tp-runtime engine core", daemon=True)
        self._thread.start()

    @property
    def executor(self) -> Executor:
        return self._supervisor.group.executor

    @property
    def scheduler(self) -> Scheduler:
        return self._supervisor.group.scheduler

    @property
    def num_restarts(self) -> int:
        return self._supervisor.num_restarts

    @property
    def healthy(self) -> bool:
        """Whether its ranks are up, and none has stopped."""
        return self._supervisor.has_ranks and not self.fatal_error and self._supervisor.group.watchdog.hears_heartbeats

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
        request, last = make_probe(version), Future[EngineCoreOutput]()
        request.on_output = last.set_result
        self.add_requests([request])
        if error := last.result().error:
            raise error

    def retire_adapter(self, version: AdapterVersion) -> None:
        """Free what a retired version holds on the ranks, once no request wants it."""
        with self._lock, contextlib.suppress(TpRuntimeError):  # the ranks are gone, and their memory with them
            self._call_locked(lambda: self.scheduler.retire_adapter(version) if self._supervisor.has_ranks else None)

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

    def set_sleeping(self, sleep: bool) -> Callable[[], None]:
        """Sleep once its requests have finished, or wake up. The result waits for that, and raises if it fails."""
        self._sleeper.orders.append(order := Order(sleep, Future()))
        self._supervisor.wakeup.set()

        def result() -> None:
            wait([order.done, self._ended], return_when=FIRST_COMPLETED)
            if order.done.done():
                order.done.result()

        return result

    def stats(self) -> EngineCoreStats:
        return self._supervisor.group.stats(self.healthy, self.num_unfinished_requests, self.num_restarts)

    def close(self) -> None:
        self._supervisor.closing.set()
        self._supervisor.wakeup.set()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    # The step. Everything from here on runs on the engine core's thread, except `_call_locked`.

    def _run_busy_loop(self) -> None:
        """Run until the ranks fail."""
        supervisor = self._supervisor
        while True:
            supervisor.check_open()
            self._process_calls()
            supervisor.group.send_steps()
            self._flush_outputs()  # only now, so that the ranks never wait for the frontend
            if self._sleeper.orders and not self._requests and not self.scheduler.expects_reply:
                self._sleeper.follow_orders()
            else:
                supervisor.group.receive(supervisor.options.step_timeout)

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
        self._supervisor.wakeup.set()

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
        if self._supervisor.has_ranks and not self._sleeper.asleep:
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

    # Start, recovery and the end.

    def _run(self) -> None:
        supervisor = self._supervisor
        with contextlib.closing(supervisor.wakeup), contextlib.suppress(Closed), contextlib.ExitStack() as stack:
            stack.callback(self._ended.set_result, None)
            try:
                supervisor.start(supervisor.options.max_model_len)
            except BaseException as error:
                return self.started.set_exception(error)
            self.started.set_result(None)
            while not self.fatal_error:
                self._shut_down(cause := self._serve())
                supervisor.retry(cause, lambda: not self._client.failed.done(), self._sleeper.back_off)
                self._client.rejoin(self)
            supervisor.stop()

    def _serve(self) -> TpRuntimeError:
        """Gives the reason why it stopped."""
        try:
            while True:
                try:
                    self._run_busy_loop()
                except TpRuntimeError as error:
                    self._recover(error)
        except Closed:
            return TpRuntimeError("the runtime is closed")
        except TpRuntimeError as error:
            return error
        except Exception as error:
            log.exception("The engine core failed")
            return TpRuntimeError(f"the engine core failed: {error!r}")

    def _recover(self, cause: TpRuntimeError) -> None:
        culprit = self._stop_ranks()
        self._supervisor.replace(cause, blames_request=bool(culprit))
        if culprit:
            self._fail(culprit, RankError(f"this request ends the ranks, even when it runs alone: {cause}"))

    def _stop_ranks(self) -> Request | None:
        """End the ranks and take back their requests. Gives the request that is to blame, if that is known."""
        self._flush_outputs()
        self._supervisor.stop()
        unfinished = self.scheduler.unfinished_requests()
        for request in unfinished:
            request.reset_for_replay()
        return self._quarantine.ranks_lost(unfinished)

    def _shut_down(self, error: TpRuntimeError) -> None:
        with self._lock:
            self.fatal_error = error
        try:
            if self._supervisor.has_ranks:
                self._stop_ranks()
            self._process_calls()
        finally:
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
