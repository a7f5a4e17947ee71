"""Runs the lines that the output lacks, keeping enough of them in the engine to fill its batches."""

from __future__ import annotations

import functools
import queue
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tp_plugins.errors import AdapterError, RequestError
from tp_runtime.core.request import Request
from tp_runtime.frontend.llm import LLM
from tp_runtime.logger import log, progress_bar
from tp_runtime.openai.batch.output import Output
from tp_runtime.openai.batch.source import Source, body_of, custom_id_of
from tp_runtime.openai.protocol.errors import ApiError
from tp_runtime.openai.protocol.models import Models
from tp_runtime.openai.protocol.parsing import MAX_BODY_BYTES, parse_object
from tp_runtime.openai.protocol.routes import AnyReply, make_reply
from tp_runtime.outputs import Completion
from tp_runtime.sampling_params import SamplingParams

_LOG_SECONDS = 30.0


@dataclass
class _Running:
    custom_id: str
    adapter: str | None
    reply: AnyReply
    requests: list[Request]
    outputs: dict[int, Completion] = field(default_factory=dict)


class Job:
    def __init__(self, llm: LLM, base: Sequence[str], source: Source, output: Output) -> None:
        self._llm, self._engine, self._source, self._output = llm, llm._engine, source, output
        self._models = Models(self._engine, base, output.identity.split_reasoning)
        self._results: queue.SimpleQueue[tuple[int, int, Completion | Exception]] = queue.SimpleQueue()
        self._running: dict[int, _Running] = {}
        self._sequences = 0  # of the running lines
        self._shown, self._logged = 0, time.monotonic()

    def run(self) -> None:
        options = self._engine.options
        window = 2 * options.max_num_seqs * options.data_parallel_size
        try:
            with progress_bar("Answering", self._source.count, options.progress) as advance:
                for number, data in self._source.lines():
                    if not self._output.progress.is_finished(number):
                        self._start(number, data)
                    while self._sequences >= window or not self._results.empty():
                        self._collect()
                    self._show(advance)
                while self._running:
                    self._collect()
                    self._show(advance)
        finally:
            self._engine.abort_requests([request for line in self._running.values() for request in line.requests])
        self._source.check_unchanged()

    def _start(self, number: int, data: bytes) -> None:
        custom_id = None
        try:
            if len(data) > MAX_BODY_BYTES:
                raise ApiError(f"the line is longer than {MAX_BODY_BYTES >> 20} MiB", code="too_large")
            line = parse_object(data)
            claimed = custom_id_of(line)
            if (owner := self._output.progress.claim(claimed, number)) != number:
                message = f"the custom_id {claimed!r} is a repeat of line {owner}'s"
                raise ApiError(message, code="duplicate_custom_id", param="custom_id")
            custom_id = claimed
            body = body_of(line)
            requests = self._models.requests(body)
            if version := requests[0].adapter:
                self._output.identity.check_served(version)
        except (ApiError, RequestError, AdapterError) as error:
            self._output.write_error(number, custom_id, ApiError.of(error))
            return
        reply = make_reply(self._models, body, requests)
        self._running[number] = _Running(custom_id, self._models.adapter(body.model), reply, requests)
        self._sequences += len(requests)
        for request in requests:
            request.offline = True
        self._engine.add_requests(requests, functools.partial(self._deliver, number))

    def _deliver(self, number: int, index: int, result: Completion | Exception) -> None:
        self._results.put((number, index, result))

    def _collect(self) -> None:
        number, index, result = self._results.get()
        if (line := self._running.get(number)) is None:  # another of its choices failed
            return
        if isinstance(result, Exception):
            self._engine.abort_requests(line.requests)
            if not isinstance(result, RequestError | AdapterError):
                self._check_ranks()
            self._output.write_error(number, line.custom_id, ApiError.of(result))
        else:
            line.outputs[index] = result
            if len(line.outputs) < len(line.requests):
                return
            outputs = [output for _, output in sorted(line.outputs.items())]
            self._output.write_response(number, line.custom_id, line.adapter, line.reply.whole(outputs))
        del self._running[number]
        self._sequences -= len(line.requests)

    def _check_ranks(self) -> None:
        """Raise if the ranks are gone for good. Then no line is to blame, and the next run should try them all."""
        self._llm.generate([0], SamplingParams(max_tokens=1))

    def _show(self, advance: Callable[[float], None]) -> None:
        advance(self._output.rows - self._shown)
        self._shown = self._output.rows
        if time.monotonic() - self._logged > _LOG_SECONDS:
            self._logged = time.monotonic()
            log.info("%d of %d lines are finished", self._output.rows, self._source.count)
