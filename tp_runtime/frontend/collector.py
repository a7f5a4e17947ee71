"""Waits for the outputs of one call to `LLM` or `AsyncLLM`."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import dataclasses
import itertools
import queue
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Self

from tp_runtime.core.request import Request
from tp_runtime.frontend.llm_engine import LLMEngine
from tp_runtime.outputs import Completion


class OutputCollector:
    """Entering it adds the requests, and leaving it aborts those that are unfinished.

    Iterate it with `for` or, if it was given a loop, with `async for`. A request's error is raised.
    """

    def __init__(
        self, engine: LLMEngine, requests: Sequence[Request], streaming: bool = False,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:  # fmt: skip
        self._engine, self._streaming, self._loop = engine, streaming, loop
        self._samples_each = [int(request.params.n) for request in requests]
        self._requests: Sequence[Request] = [sample for request in requests for sample in request.fork()]
        for request in self._requests:
            request.streaming = streaming
        self._outputs: queue.SimpleQueue[tuple[int, Completion | Exception]] = queue.SimpleQueue()
        self._available = asyncio.Semaphore(0)  # counts the outputs for a coroutine, which may not block
        self._finished: dict[int, Completion] = {}

    @property
    def completions(self) -> list[Completion]:
        """For each request, the last output of its samples, once the iteration has ended."""
        finished = (self._finished[index] for index in itertools.count())
        grouped = (list(itertools.islice(finished, count)) for count in self._samples_each)
        return [dataclasses.replace(first, _other_samples=tuple(others)) for first, *others in grouped]

    def __len__(self) -> int:
        """The samples of all its requests."""
        return sum(self._samples_each)

    def __enter__(self) -> Self:
        try:
            self._engine.add_requests(self._requests, self._put, self._streaming)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self._engine.abort_requests(self._requests)
        self._requests = ()  # they refer to this, and a cycle would keep their outputs until a garbage collection

    def __iter__(self) -> Iterator[Completion]:
        while len(self._finished) < len(self._requests):
            yield self._take()

    async def __aiter__(self) -> AsyncIterator[Completion]:
        while len(self._finished) < len(self._requests):
            await self._available.acquire()
            yield self._take()

    def _put(self, index: int, output: Completion | Exception) -> None:
        self._outputs.put((index, output))
        if self._loop:
            with contextlib.suppress(RuntimeError):  # the loop has closed, and nobody is listening
                self._loop.call_soon_threadsafe(self._available.release)

    def _take(self) -> Completion:
        index, output = self._outputs.get()
        if isinstance(output, Exception):
            # A copy, since the engine core may keep its error, and a traceback would keep the caller's LLM open.
            raise copy.copy(output) from output.__cause__
        if output.finish_reason:
            self._finished[index] = output
        return output
