"""The frontend's handle on the engine cores, one for each data-parallel group."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, as_completed
from pathlib import Path

from tp_plugins.errors import TpRuntimeError
from tp_runtime.core.engine_core import EngineCore
from tp_runtime.core.request import EngineCoreOutput, Request
from tp_runtime.core.routing import Router
from tp_runtime.executor.launchers import make_launcher
from tp_runtime.loader.executor_config import ExecutorConfig
from tp_runtime.logger import log
from tp_runtime.options import Options
from tp_runtime.outputs import RankInfo


class EngineCoreClient:
    """Routes requests to the cores, and calls each one's `on_output` on a thread of its own, so that no step waits.

    `configure` is given the kind of device that the launcher found.
    """

    def __init__(self, options: Options, configure: Callable[[str], ExecutorConfig], folder: Path) -> None:
        self._router = Router(options.data_parallel_size, options.max_loras)
        self._lock = threading.Lock()
        self._closing = False
        self.sleeping = False  # from the call of `sleep` until `wake_up` has succeeded
        self._outputs: queue.SimpleQueue[list[EngineCoreOutput] | None] = queue.SimpleQueue()
        self._output_thread = threading.Thread(target=self._process_outputs, name="tp-runtime outputs", daemon=True)
        self.failed: Future[TpRuntimeError] = Future()  # its result is why no group will ever serve again
        self.failed.set_running_or_notify_cancel()  # so that no waiter can cancel it
        self.cores: list[EngineCore] = []
        with contextlib.ExitStack() as stack:
            self._output_thread.start()
            stack.callback(self._stop_output_thread)
            count = options.data_parallel_size
            launchers = [stack.enter_context(contextlib.closing(make_launcher(options, i))) for i in range(count)]
            self.executor_config = configure(launchers[0].device)
            for index, launcher in enumerate(launchers):
                self.cores.append(EngineCore(launcher, self.executor_config, options, folder, index, self))
                stack.callback(self.cores[-1].close)
            stack.callback(setattr, self, "_closing", True)
            for started in as_completed(core.started for core in self.cores):
                started.result()
            pools = [core.executor.pool for core in self.cores]
            adapter_bytes = min(self.executor_config.adapter_bytes, *(pool.adapter_bytes for pool in pools))
            self.executor_config = dataclasses.replace(self.executor_config, adapter_bytes=adapter_bytes)
            self.close = stack.pop_all().close

    @property
    def healthy(self) -> bool:
        """Whether every rank is up."""
        return all(core.healthy for core in self.cores)

    @property
    def ready(self) -> bool:
        """Whether some group can serve now."""
        return not self.sleeping and any(core.healthy for core in self.cores)

    def add_requests(self, requests: Sequence[Request]) -> None:
        """The requests of one call. A call over several adapters is an offline job."""
        call, several_adapters = object(), len({request.adapter for request in requests}) > 1
        for request in requests:
            request.call = None if request.streaming else call
            request.offline |= several_adapters
        self._route(requests)

    def _route(self, requests: Sequence[Request]) -> None:
        """Groups that are replacing their ranks get requests only if all are."""
        with self._lock:
            if self.sleeping:
                raise TpRuntimeError("the runtime is asleep; call wake_up() first")
            alive = {index: core for index, core in enumerate(self.cores) if not core.fatal_error}
            usable = [index for index, core in alive.items() if core.healthy] or list(alive) or [0]
            loads = {index: self.cores[index].num_unfinished_requests for index in usable}
            shares = defaultdict(list)
            for request in requests:
                chosen = self._router.choose(request.adapter.number if request.adapter else None, loads)
                shares[chosen].append(request)
                loads[chosen] += 1
            refused = []
            for index, share in shares.items():
                try:
                    self.cores[index].add_requests(share)
                except TpRuntimeError:
                    if all(core.fatal_error for core in self.cores):
                        raise
                    refused += share
        if refused:
            self._route(refused)

    def abort_requests(self, requests: Sequence[Request]) -> None:
        """A request may be between two groups, so it is marked before they are told."""
        for request in requests:
            request.abort_requested = True
        for core in self.cores:
            core.abort_requests(requests)

    def sleep(self) -> None:
        """Refuse new requests, wait for those under way, and free the GPUs. One thread at a time may call it."""
        with self._lock:
            self.sleeping = True
        self._set_sleeping(True)

    def wake_up(self) -> None:
        """If a group cannot, all stay asleep."""
        try:
            self._set_sleeping(False)
        except TpRuntimeError as error:
            self._set_sleeping(True)  # which raises in turn if it is closed, or has failed for good
            raise TpRuntimeError(f"the runtime cannot wake up, and is still asleep: {error}") from None
        self.sleeping = False

    def _set_sleeping(self, sleep: bool) -> None:
        for result in [core.set_sleeping(sleep) for core in self.cores]:
            result()
        if self._closing:
            raise TpRuntimeError("the runtime is closed")
        if self.failed.done():
            raise copy.copy(self.failed.result())

    def ranks(self) -> list[RankInfo]:
        return [rank for core in self.cores for rank in core.executor.ranks]

    def put_outputs(self, outputs: list[EngineCoreOutput]) -> None:
        self._outputs.put(outputs)

    def take_over(self, requests: Sequence[Request], cause: TpRuntimeError) -> None:
        if self._closing:
            raise TpRuntimeError("the runtime is closed")
        with self._lock:
            if not self.failed.done() and all(core.fatal_error for core in self.cores):
                self.failed.set_result(cause)
        self._route(requests)

    def rejoin(self, core: EngineCore) -> None:
        with self._lock:
            if not self.failed.done():
                core.fatal_error = None

    def _process_outputs(self) -> None:
        for outputs in iter(self._outputs.get, None):
            for output in outputs:
                try:
                    output.request.on_output(output)
                except Exception:
                    log.exception("A request's output could not be delivered")

    def _stop_output_thread(self) -> None:
        self._outputs.put(None)
        if threading.current_thread() is not self._output_thread:
            self._output_thread.join()
