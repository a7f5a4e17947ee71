"""The life of a completion or chat request, from its admission to its last token."""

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
from tp_runtime.openai.server.dispatcher import LoopDispatcher
from tp_runtime.openai.server.metrics import Metrics
from tp_runtime.outputs import Completion


class ServingState:
    """What all HTTP requests share. It belongs to the event loop."""

    def __init__(self, models: Models, metrics: Metrics, max_queue: int) -> None:
        self.models, self.metrics, self._max_queue = models, metrics, max_queue
        self.accepted = 0
        self.requests: set[ServingRequest] = set()
        self.threads = ThreadPoolExecutor(8, "tp-runtime prompts")  # the loop's own may all be waiting on adapters
        metrics.accepted.set_function(lambda: self.accepted)

    @functools.cached_property
    def dispatcher(self) -> LoopDispatcher:
        return LoopDispatcher()

    def admit(self, sequences: int) -> None:
        if sequences > self._max_queue:
            raise ApiError(f"the request has {sequences} sequences, and the queue holds {self._max_queue}", param="n")
        if self.accepted + sequences > self._max_queue:
            message = f"the queue of {self._max_queue} sequences is full; try again shortly"
            raise ApiError(message, 429, "queue_full")
        self.accepted += sequences

    def abort_all(self) -> None:
        for request in list(self.requests):
            request.fail(ApiError("the server is shutting down, and its drain timeout has passed", 503, "unavailable"))


class ServingRequest:
    """One HTTP request, with an engine request for each choice.

    Tokens collect here until they are taken, so the engine never waits for a client.
    """

    def __init__(self, serving: ServingState, body: CompletionBody | ChatBody) -> None:
        serving.admit(body.sequences)
        serving.requests.add(self)
        self._serving, self._body, self._num_unfinished = serving, body, body.sequences
        self._engine_requests: list[Request] = []
        self._outputs: dict[int, list[Completion]] = {}
        self._error: Exception | None = None
        self._ready = asyncio.Event()
        self._arrival_time = time.monotonic()
        self._last_token_time: dict[int, float] = {}  # when each choice last had a token

    @property
    def is_finished(self) -> bool:
        return not (self._num_unfinished or self._outputs or self._error)

    async def start(self) -> Reply:
        """Even a whole reply streams from the engine, so that the metrics see each token's time."""
        serving, models = self._serving, self._serving.models
        deliver = functools.partial(serving.dispatcher.call_soon, self._on_output)
        requests = await asyncio.wrap_future(serving.threads.submit(models.requests, self._body))
        self._engine_requests = requests
        reply = Reply(models, self._body, requests)
        for request in requests:
            request.streaming = self._body.stream
        models.engine.add_requests(requests, deliver, streaming=True)
        return reply

    async def get_outputs(self) -> dict[int, Completion]:
        """What is new in each choice. A stream waits for any token, and a whole reply for the last."""
        await self._ready.wait()
        if self._error and not (self._body.stream and self._outputs):
            raise self._error
        if not self._error:
            self._ready.clear()
        outputs, self._outputs = self._outputs, {}
        return {index: _merge(deltas) for index, deltas in outputs.items()}

    def close(self) -> None:
        """Free whatever is unfinished."""
        self._serving.requests.discard(self)
        self._serving.accepted -= self._num_unfinished
        self._num_unfinished = 0
        self._serving.models.engine.abort_requests(self._engine_requests)
        self._engine_requests = []

    def fail(self, error: Exception) -> None:
        if self._num_unfinished:
            self._error = error
            self.close()
            self._ready.set()

    def _on_output(self, index: int, output: Completion | Exception) -> None:
        if isinstance(output, Exception):
            self.fail(output)
        elif self._num_unfinished:
            self._record_metrics(index, output)
            self._outputs.setdefault(index, []).append(output)
            if output.finish_reason:
                self._num_unfinished -= 1
                self._serving.accepted -= 1
            if self._body.stream or not self._num_unfinished:
                self._ready.set()

    def _record_metrics(self, index: int, output: Completion) -> None:
        metrics, now = self._serving.metrics, time.monotonic()
        if index in self._last_token_time:
            metrics.between_tokens.observe(now - self._last_token_time[index])
        else:
            metrics.first_token.observe(now - self._arrival_time)
            metrics.prompt_tokens.inc(len(output.prompt_token_ids))
        metrics.generated_tokens.inc(len(output.token_ids))
        self._last_token_time[index] = now


def _merge(outputs: list[Completion]) -> Completion:
    if len(outputs) == 1:
        return outputs[0]
    flat = itertools.chain.from_iterable
    return dataclasses.replace(
        outputs[0],
        text="".join(output.text for output in outputs),
        token_ids=list(flat(output.token_ids for output in outputs)),
        logprobs=list(flat(output.logprobs for output in outputs)),
        top_logprobs=list(flat(output.top_logprobs or () for output in outputs)) or None,
        finish_reason=outputs[-1].finish_reason,
    )
