"""Sends steps to the ranks, with the bitmasks of their grammars."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher
from msgspec.structs import replace

from tp_plugins.errors import RequestError
from tp_runtime.core.request import Request
from tp_runtime.core.step import SchedulerOutput
from tp_runtime.grammar import LEXERS
from tp_workers.protocol.messages import Command
from tp_workers.protocol.sampling_messages import Sample, SamplingMetadata


class _Row(NamedTuple):
    index: int  # type: ignore[assignment]
    request: Request
    position: int  # of the token that it samples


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
        self._held: tuple[Sample, list[_Row]] | None = None
        self._behind: list[Command] = []
        self._cursors: dict[Request, _Cursor] = {}
        self._scratch = np.empty(0, np.uint32)

    def send(self, command: Command) -> None:
        if self._held:
            self._behind.append(command)
        else:
            self._send(command)

    def send_step(self, step: SchedulerOutput, sampling: Sequence[Request]) -> None:
        """`sampling` has the request of each row that samples."""
        self._send(step.forward)
        rows = [_Row(row, one, len(one.token_ids) - 1) for row, one in enumerate(sampling) if one.grammar]
        if rows:
            self._held = step.sample, rows
            self.flush()
        else:
            self._cursors = {request: cursor for request, cursor in self._cursors.items() if not request.is_finished}
            self._send(step.sample)

    def flush(self) -> None:
        """Send what is held, if its tokens have come. Call it before scheduling another step."""
        if not self._held:
            return
        sample, rows = self._held
        rows = [row for row in rows if not row.request.is_finished]
        if any(row.request.num_tokens < row.position for row in rows):
            return
        bitmasks: dict[bytes, int] = {}  # rows often have the same, as inside any string
        for row, bitmask in zip(rows, self._bitmasks([row.request for row in rows]), strict=True):
            metadata = sample.metadata.get(row.index, SamplingMetadata())
            sample.metadata[row.index] = replace(metadata, bitmask=bitmasks.setdefault(bitmask, len(bitmasks)))
        self._send(replace(sample, bitmasks=list(bitmasks)))
        self._held, behind, self._behind = None, self._behind, []
        for command in behind:
            self._send(command)
        for _, request, _ in rows:
            if problem := self._cursors[request].matcher.get_error():
                assert request.grammar is not None
                request.grammar.forget()
                self._fail(request, RequestError(f"the schema or grammar could not be enforced: {problem[:500]}"))
        self._cursors = {request: cursor for request, cursor in self._cursors.items() if not request.is_finished}

    def _bitmasks(self, requests: Sequence[Request]) -> list[bytes]:
        """Tokenizers may differ in size, and llguidance fills the masks of one size at a time."""
        bitmasks = [b""] * len(requests)
        grammars = [request.grammar for request in requests if request.grammar]
        cursors = list(map(self._advance, requests))
        for words in {grammar.mask_words for grammar in grammars}:
            rows = [row for row, grammar in enumerate(grammars) if grammar.mask_words == words]
            rows.sort(key=lambda row: cursors[row].lexer)  # a thread takes neighbours
            if len(self._scratch) < len(rows) * words:
                self._scratch = np.empty(len(rows) * words, np.uint32)
            masks = self._scratch[: len(rows) * words].reshape(len(rows), words)
            work = [(cursors[row].matcher, index) for index, row in enumerate(rows)]
            _threads().unsafe_compute_mask_ptr(work, masks.ctypes.data, 4 * words, len(rows))
            for row, mask in zip(rows, masks, strict=True):
                if cursors[row].matcher.is_accepting():
                    for token_id in grammars[row].eos_ids:
                        mask[token_id // 32 : token_id // 32 + 1] |= np.uint32(1 << token_id % 32)
                bitmasks[row] = mask.tobytes()
        return bitmasks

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
