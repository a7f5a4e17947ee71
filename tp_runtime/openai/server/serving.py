"""The life of a completion or chat request, from its admission to its last token."""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Callable
from typing import Any, TypeVar

from tp_runtime.core.request import Request
from tp_runtime.openai.protocol.bodies import ChatBody, CompletionBody
from tp_runtime.openai.protocol.errors import ApiError
from tp_runtime.openai.protocol.routes import AnyReply, make_reply
from tp_runtime.openai.server.accounts import Account
from tp_runtime.openai.server.shares import Claim
from tp_runtime.openai.server.state import ServingState
from tp_runtime.outputs import Completion, join_parts

_Result = TypeVar("_Result")

MAX_VALUES = 1 << 21  # a prompt's log-probabilities and the top ones of new tokens: much memory for little GPU time
_VALUE_BYTES = 100
_TOKENS_A_VALUE = 8  # of a prompt that is repeated without log-probabilities
_VALUES_AN_ENTRY = 3  # of `prompt_logprobs`, which has a rank and a spelling too
_LARGE = 4096  # tokens and values: work on more leaves the event loop
_JOIN_EVERY = 64  # parts of one token each, which take several times the memory of their token


class ServingRequest:
    """One HTTP request, with an engine request for each choice.

    Tokens collect here until they are taken, so the engine never waits for a client.
    """

    def __init__(self, serving: ServingState, account: Account, body: CompletionBody | ChatBody) -> None:
        self._serving, self._account, self._body = serving, account, body
        self._tenant = serving.tenant(account, body.model)
        self._unfinished = serving.admit(account, self._tenant, body.sequences)
        self._memory = Claim(serving.memory, self._tenant)
        self._bill = serving.metrics.bills.get(self._tenant.name)
        serving.requests.add(self)
        self._engine_requests: list[Request] = []
        self._outputs: dict[int, list[Completion]] = {}
        self._size = 0  # of `_outputs`, in tokens and values
        self._num_values = 0  # that are generated and in `_outputs`; those of the prompts are claimed until the end
        self._error: Exception | None = None
        self._ready = asyncio.Event()
        self.is_held = False  # until the server resumes
        self._arrival_time = time.monotonic()
        self._last_token_time: dict[int, float] = {}  # when each choice last had a token

    @property
    def is_finished(self) -> bool:
        return not (self._unfinished.amount or self._outputs or self._error)

    @property
    def has_generated(self) -> bool:
        """Whether the engine is done with it, though its client may still be reading."""
        return not self._unfinished.amount

    async def start(self) -> AnyReply:
        """Even a whole reply streams from the engine, so that the metrics see each token's time."""
        serving = self._serving
        if serving.paused:
            await self._wait_for_resume()
        if serving.engine.core_client.sleeping:  # the engine's own error would be hidden from a tenant
            raise ApiError("the server is asleep until its operator wakes it up", 503, "unavailable")
        requests, reply = await serving.workers.run(self._tenant, self._prepare)
        if self._error:
            raise self._error
        self._engine_requests = requests
        num_tokens = sum(request.num_prompt_tokens for request in requests)
        if (values := self._prompt_values(num_tokens)) > MAX_VALUES:
            raise _too_large(f"would hold {values}")
        self._memory.take(values * _VALUE_BYTES)
        deliver = functools.partial(serving.dispatcher.call_soon, self._on_output)
        size = 16 * len(requests) + num_tokens // 16  # copying a token is much quicker than encoding one
        await self._run(size, serving.engine.add_requests, requests, deliver, True)
        return reply

    async def take_outputs(self, encode: Callable[[dict[int, Completion]], bytes]) -> bytes:
        """What is new in each choice, encoded. A stream waits for any token, and a whole reply for the last."""
        await self._ready.wait()
        if self._error and not (self._body.stream and self._outputs):
            raise self._error
        if not self._error:
            self._ready.clear()
        outputs, size, values = self._outputs, self._size, self._num_values
        self._outputs, self._size, self._num_values = {}, 0, 0
        data = await self._run(size, lambda: encode({index: join_parts(parts) for index, parts in outputs.items()}))
        if values:
            self._memory.add(-values * _VALUE_BYTES)
        return data

    def close(self) -> None:
        self._abort()
        self._memory.release()

    def fail(self, error: Exception) -> None:
        if self._unfinished.amount:
            self._error = error
            self._abort()
            self._ready.set()

    def resume(self) -> None:
        if self.is_held:
            self._ready.set()

    async def _wait_for_resume(self) -> None:
        """Before its adapter's name is resolved, so that it gets the version which was loaded in the pause."""
        self.is_held = True
        while self._serving.paused:
            await self._ready.wait()
            if self._error:
                raise self._error
            self._ready.clear()
        self.is_held = False

    def _abort(self) -> None:
        self._serving.requests.discard(self)
        self._unfinished.release()
        self._serving.engine.abort_requests(self._engine_requests)
        self._engine_requests = []

    def _prepare(self) -> tuple[list[Request], AnyReply]:
        models, body = self._serving.models(self._account), self._body
        requests = models.requests(body)
        for request in requests:
            request.streaming = body.stream
        return requests, make_reply(models, body, requests)

    async def _run(self, size: int, function: Callable[..., _Result], *arguments: Any) -> _Result:
        if size > _LARGE:
            return await self._serving.workers.run(self._tenant, function, *arguments)
        return function(*arguments)

    def _prompt_values(self, num_tokens: int) -> int:
        body = self._body
        if isinstance(body, CompletionBody) and body.prompt_logprobs is not None:
            return num_tokens * (1 + body.prompt_logprobs) * _VALUES_AN_ENTRY
        if body.echo and body.num_top_logprobs is not None:
            return num_tokens * (1 + body.num_top_logprobs)
        return num_tokens // _TOKENS_A_VALUE if body.echo or body.return_token_ids else 0

    def _on_output(self, index: int, output: Completion | Exception) -> None:
        if isinstance(output, Exception):
            self.fail(output)
        elif self._unfinished.amount:
            self._keep(index, output)
            self._record_metrics(index, output)
            if output.finish_reason:
                self._unfinished.add(-1)
            if self._memory.amount > MAX_VALUES * _VALUE_BYTES:
                self.fail(_too_large("has more than that waiting to be sent"))
            if self._body.stream or not self._unfinished.amount:
                self._ready.set()

    def _keep(self, index: int, output: Completion) -> None:
        parts = self._outputs.setdefault(index, [])
        parts.append(output)
        if len(parts) >= _JOIN_EVERY and len(parts[-_JOIN_EVERY].token_ids) < _JOIN_EVERY:
            parts[-_JOIN_EVERY:] = [join_parts(parts[-_JOIN_EVERY:])]
        values = len(output.token_ids) * (self._body.num_top_logprobs or 0)
        self._size += len(output.token_ids) + values
        if index not in self._last_token_time:
            self._size += self._prompt_values(len(output.prompt_token_ids))
        if values:
            self._num_values += values
            self._memory.add(values * _VALUE_BYTES)

    def _record_metrics(self, index: int, output: Completion) -> None:
        metrics, now = self._serving.metrics, time.monotonic()
        if index in self._last_token_time:
            metrics.between_tokens.observe(now - self._last_token_time[index])
        else:
            metrics.first_token.observe(now - self._arrival_time)
            metrics.prompt_tokens.inc(len(output.prompt_token_ids))
            if self._bill and not index % self._body.n:
                self._bill.prompt_tokens.inc(len(output.prompt_token_ids))
        metrics.generated_tokens.inc(len(output.token_ids))
        if self._bill:
            self._bill.generated_tokens.inc(len(output.token_ids))
        self._last_token_time[index] = now


def _too_large(finding: str) -> ApiError:
    message = f"a reply may hold {MAX_VALUES} values (log-probabilities and echoed prompts), and this one {finding}"
    return ApiError(f"{message}; ask for fewer choices or log-probabilities", code="reply_too_large")
