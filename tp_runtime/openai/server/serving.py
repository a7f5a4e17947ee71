"""A completion or chat call, from its admission to its last token."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

from tp_runtime.core.request import Request
from tp_runtime.openai.protocol.bodies import ChatBody, CompletionBody
from tp_runtime.openai.protocol.errors import ApiError
from tp_runtime.openai.protocol.models import Models
from tp_runtime.openai.protocol.replies import Reply
from tp_runtime.openai.server.dispatcher import Mailbox
from tp_runtime.openai.server.metrics import Metrics
from tp_runtime.outputs import Completion


class ServingState:
    """What calls share. It belongs to the event loop."""

    def __init__(self, models: Models, metrics: Metrics, max_queue: int) -> None:
        self.models, self.metrics, self._max_queue = models, metrics, max_queue
        self.accepted = 0
        self.calls: set[ServingRequest] = set()
        self.threads = ThreadPoolExecutor(8, "tp-runtime prompts")  # the loop's own may all be waiting on adapters
        metrics.accepted.set_function(lambda: self.accepted)

    @functools.cached_property
    def mailbox(self) -> Mailbox:
        return Mailbox()

    def admit(self, sequences: int) -> None:
        if sequences > self._max_queue:
            raise ApiError(f"the request has {sequences} sequences, and the queue holds {self._max_queue}", param="n")
        if self.accepted + sequences > self._max_queue:
            message = f"the queue of {self._max_queue} sequences is full; try again shortly"
            raise ApiError(message, 429, "queue_full")
        self.accepted += sequences

    def give_up(self) -> None:
        for call in list(self.calls):
            call.fail(ApiError("the server is shutting down, and its drain timeout has passed", 503, "unavailable"))


class ServingRequest:
    """Tokens collect here until they are taken, so the runtime never waits for a client."""

    def __init__(self, serving: ServingState, body: CompletionBody | ChatBody) -> None:
        serving.admit(body.sequences)
        serving.calls.add(self)
        self._serving, self._body, self._unfinished = serving, body, body.sequences
        self._requests: list[Request] = []
        self._parts: dict[int, list[Completion]] = {}
        self._error: Exception | None = None
        self._news = asyncio.Event()
        self._arrived = time.monotonic()
        self._latest: dict[int, float] = {}  # when each choice last had a token

    @property
    def ended(self) -> bool:
        return not (self._unfinished or self._parts or self._error)

    async def start(self) -> Reply:
        """Even a whole reply streams from the runtime, so that the metrics see each token's time."""
        models, deliver = self._serving.models, functools.partial(self._serving.mailbox.post, self._on_output)
        requests = self._requests = await asyncio.wrap_future(self._serving.threads.submit(models.requests, self._body))
        reply = Reply(models, self._body, requests)
        models.engine.add_requests(requests, deliver, streaming=True)
        return reply

    async def take(self) -> dict[int, Completion]:
        """What is new in each choice. A stream waits for any token, and a whole reply for the last."""
        await self._news.wait()
        if self._error and not (self._body.stream and self._parts):
            raise self._error
        if not self._error:
            self._news.clear()
        parts, self._parts = self._parts, {}
        return {index: _joined(some) for index, some in parts.items()}

    def close(self) -> None:
        """Free whatever is unfinished."""
        self._serving.calls.discard(self)
        self._serving.accepted -= self._unfinished
        self._unfinished = 0
        self._serving.models.engine.abort_requests(self._requests)
        self._requests = []

    def fail(self, error: Exception) -> None:
        if self._unfinished:
            self._error = error
            self.close()
            self._news.set()

    def _on_output(self, index: int, part: Completion | Exception) -> None:
        if isinstance(part, Exception):
            self.fail(part)
        elif self._unfinished:
            self._measure(index, part)
            self._parts.setdefault(index, []).append(part)
            if part.finish_reason:
                self._unfinished -= 1
                self._serving.accepted -= 1
            if self._body.stream or not self._unfinished:
                self._news.set()

    def _measure(self, index: int, part: Completion) -> None:
        metrics, now = self._serving.metrics, time.monotonic()
        if index in self._latest:
            metrics.between_tokens.observe(now - self._latest[index])
        else:
            metrics.first_token.observe(now - self._arrived)
            metrics.prompt_tokens.inc(len(part.prompt_token_ids))
        metrics.generated_tokens.inc(len(part.token_ids))
        self._latest[index] = now


def _joined(parts: list[Completion]) -> Completion:
    if len(parts) == 1:
        return parts[0]
    flat = itertools.chain.from_iterable
    return dataclasses.replace(
        parts[0],
        text="".join(part.text for part in parts),
        token_ids=list(flat(part.token_ids for part in parts)),
        logprobs=list(flat(part.logprobs for part in parts)),
        top_logprobs=list(flat(part.top_logprobs or () for part in parts)) or None,
        finish_reason=parts[-1].finish_reason,
    )
