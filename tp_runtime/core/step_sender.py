"""Sends steps to the ranks, with the bitmasks of their grammars."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher
from msgspec.structs import replace

from tp_plugins.errors import RequestError
from tp_runtime.core.request import Request
from tp_runtime.core.step import InFlightStep, SchedulerOutput
from tp_runtime.grammar import LEXERS, Grammar
from tp_workers.protocol.messages import Command
from tp_workers.protocol.sampling_messages import Sample, SamplingMetadata


class _Held(NamedTuple):
    sample: Sample
    step: InFlightStep
    positions: dict[Request, int]  # of the first token that each request with a grammar samples


class _Row(NamedTuple):
    index: int  # type: ignore[assignment]
    grammar: Grammar
    cursor: _Cursor


@dataclass
class _Cursor:
    matcher: LLMatcher
    lexer: int  # equal for matchers that share one
    position: int  # of the first token that it has not consumed


class StepSender:
    """A row's bitmask depends on the token that the step before is still sampling.

    So the `Forward` goes at once, and its `Sample` when that token has come: the masks are computed while the GPU runs
    the forward pass. Other commands wait behind the `Sample`. Matchers consume only reported tokens, so preemption
    leaves them right, and a new sender rebuilds them from the requests.
    """

    def __init__(self, send: Callable[[Command], None], fail: Callable[[Request, RequestError], None]) -> None:
        self._send, self._fail = send, fail
        self._held: _Held | None = None
        self._behind: list[Command] = []
        self._cursors: dict[Request, _Cursor] = {}
        self._scratch = np.empty(0, np.uint32)

    def send(self, command: Command) -> None:
        if self._held:
            self._behind.append(command)
        else:
            self._send(command)

    def send_step(self, messages: SchedulerOutput, step: InFlightStep) -> None:
        self._send(messages.forward)
        if positions := {request: len(request.token_ids) - 1 for request in step.sampling if request.grammar}:
            self._held = _Held(messages.sample, step, positions)
            self.flush()
        else:
            self._cursors = {request: cursor for request, cursor in self._cursors.items() if not request.is_finished}
            self._send(messages.sample)

    def flush(self) -> None:
        """Send what is held, if its tokens have come. Call it before scheduling another step."""
        if not self._held:
            return
        sample, step, positions = self._held
        requests = [request for request in positions if not request.is_finished]
        if any(request.num_tokens < positions[request] for request in requests):
            return
        rows = [row for request in requests for row in self._rows(request, step)]
        bitmasks: dict[bytes, int] = {}  # rows often have the same, as inside any string
        for row, bitmask in zip(rows, self._bitmasks(rows), strict=True):
            metadata = sample.metadata.get(row.index, SamplingMetadata())
            sample.metadata[row.index] = replace(metadata, bitmask=bitmasks.setdefault(bitmask, len(bitmasks)))
        self._send(replace(sample, bitmasks=list(bitmasks)))
        self._held, behind, self._behind = None, self._behind, []
        for command in behind:
            self._send(command)
        failed = {row.index for row in rows if row.cursor.matcher.is_error()}
        for request in requests if failed else ():
            assert request.grammar is not None
            if problem := self._cursors[request].matcher.get_error():
                request.grammar.forget()
                self._fail(request, RequestError(f"the schema or grammar could not be enforced: {problem[:500]}"))
            elif draft := step.drafts.token_ids.get(request):  # the error is the request's only if it really gets there
                first = step.sampling[request] + 1
                del draft[next((index for index in range(len(draft)) if first + index in failed), len(draft)) :]
        self._cursors = {request: cursor for request, cursor in self._cursors.items() if not request.is_finished}

    def forced_token_ids(self, request: Request) -> list[int]:
        """Those with which its grammar must go on, after the tokens that have been reported."""
        return self._advance(request).matcher.compute_ff_tokens()

    def _rows(self, request: Request, step: InFlightStep) -> Iterator[_Row]:
        """A draft is withdrawn from its first token that the grammar forbids."""
        assert request.grammar is not None
        row, cursor, draft = step.sampling[request], self._advance(request), step.drafts.token_ids.get(request, [])
        yield _Row(row, request.grammar, cursor)
        for index, token_id in enumerate(draft):
            cursor = _Cursor(cursor.matcher.deep_copy(), cursor.lexer, cursor.position + 1)
            if not cursor.matcher.try_consume_tokens([token_id]):
                del draft[index:]
                return
            yield _Row(row + 1 + index, request.grammar, cursor)

    def _bitmasks(self, rows: Sequence[_Row]) -> list[bytes]:
        """Tokenizers may differ in size, and llguidance fills the masks of one size at a time."""
        bitmasks: dict[int, bytes] = {}
        for words in {row.grammar.mask_words for row in rows}:
            alike = [row for row in rows if row.grammar.mask_words == words]
            alike.sort(key=lambda row: row.cursor.lexer)  # a thread takes neighbours
            if len(self._scratch) < len(alike) * words:
                self._scratch = np.empty(len(alike) * words, np.uint32)
            masks = self._scratch[: len(alike) * words].reshape(len(alike), words)
            work = [(row.cursor.matcher, index) for index, row in enumerate(alike)]
            _threads().unsafe_compute_mask_ptr(work, masks.ctypes.data, 4 * words, len(alike))
            for row, mask in zip(alike, masks, strict=True):
                if row.cursor.matcher.is_accepting():
                    for token_id in row.grammar.eos_ids:
                        mask[token_id // 32 : token_id // 32 + 1] |= np.uint32(1 << token_id % 32)
                bitmasks[row.index] = mask.tobytes()
        return [bitmasks[row.index] for row in rows]

    def _advance(self, request: Request) -> _Cursor:
        assert request.grammar is not None
        if not (cursor := self._cursors.get(request)):
            matcher = request.grammar.matchers[request.seed % len(request.grammar.matchers)]
            cursor = self._cursors[request] = _Cursor(matcher.deep_copy(), id(matcher), request.num_prompt_tokens)
        cursor.matcher.consume_tokens(request.token_ids[cursor.position : request.num_tokens])
        cursor.position = request.num_tokens
        return cursor


@functools.cache
def _threads() -> LLExecutor:
    return LLExecutor(min(LEXERS, os.cpu_count() or 1))
