"""The runtime's own listeners."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future

from tp_plugins.errors import TpRuntimeError
from tp_runtime.adapters.version import AdapterVersion
from tp_runtime.core.request import Listener, Request
from tp_runtime.logger import log
from tp_runtime.outputs import FinishReason
from tp_runtime.sampling_params import SamplingParams


class Probe:
    """A request for one token, which shows that the ranks can run, and brings them the adapter if there is one."""

    def __init__(self, adapter: AdapterVersion | None = None) -> None:
        self.request = Request([0], SamplingParams(max_tokens=1, temperature=0), adapter, self, 2, frozenset())
        self.outcome: Future[None] = Future()

    def scored(self, logprob: float, top_logprobs: dict[int, float] | None) -> None:
        pass

    def generated(
        self, token: int, logprob: float, top_logprobs: dict[int, float] | None, last: FinishReason | None
    ) -> bool:
        return True

    def finished(self) -> None:
        self.outcome.set_result(None)

    def failed(self, error: Exception) -> None:
        self.outcome.set_exception(error)


class Guarded:
    """Wraps a request's listener, so that an exception in it fails that request and not the engine core."""

    def __init__(self, request: Request) -> None:
        self._request: Request | None = request
        self._inner: Listener = request.listener
        self._error: Exception | None = None
        self._ended: Callable[[Request], None]

    @classmethod
    def watch(cls, request: Request, ended: Callable[[Request], None]) -> None:
        """`ended` is told first when the request ends. It replaces that of an earlier call."""
        guard = request.listener if isinstance(request.listener, cls) else cls(request)
        request.listener, guard._ended = guard, ended

    def scored(self, logprob: float, top_logprobs: dict[int, float] | None) -> None:
        try:
            self._inner.scored(logprob, top_logprobs)
        except Exception as error:
            self._error = self._error or _wrap(error)

    def generated(
        self, token: int, logprob: float, top_logprobs: dict[int, float] | None, last: FinishReason | None
    ) -> bool:
        try:
            return self._error is not None or self._inner.generated(token, logprob, top_logprobs, last)
        except Exception as error:
            self._error = _wrap(error)
            return True

    def finished(self) -> None:
        if self._error:
            return self.failed(self._error)
        self._leave()
        try:
            self._inner.finished()
        except Exception as error:
            self.failed(_wrap(error))

    def failed(self, error: Exception) -> None:
        self._leave()
        try:
            self._inner.failed(error)
        except Exception:
            log.exception("A request's error could not be delivered")

    def _leave(self) -> None:
        if self._request:
            self._ended(self._request)
            self._request = None  # a cycle would keep the request's adapter until the next garbage collection


def _wrap(error: Exception) -> Exception:
    if isinstance(error, TpRuntimeError):
        return error
    wrapped = TpRuntimeError(f"the request's answer could not be made: {error!r}")
    wrapped.__cause__ = error
    return wrapped
