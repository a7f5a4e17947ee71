"""Turns what the engine core reports of a request into `Completion`s."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from tp_plugins.errors import RequestError, TpRuntimeError
from tp_runtime.chat.parser import Parsed, ReplyParser
from tp_runtime.core.request import EngineCoreOutput, Request
from tp_runtime.frontend.detokenizer import IncrementalDetokenizer
from tp_runtime.outputs import Completion, FinishReason
from tp_runtime.tokenizer import Tokenizer


class OutputProcessor:
    """One request's `on_output`. It delivers one completion at the end or, streaming, one for each token.

    The engine core knows only ids, so a stop string is found here: the request is aborted, and what it has sampled
    in the meantime is dropped.
    """

    def __init__(
        self, request: Request, tokenizer: Tokenizer, streaming: bool,
        deliver: Callable[[Completion | Exception], None], abort: Callable[[Sequence[Request]], None],
    ) -> None:  # fmt: skip
        self._prompt, self._params = list(request.token_ids), request.params
        self._tokenizer, self._streaming, self._deliver, self._abort = tokenizer, streaming, deliver, abort
        stops = self._params._stop_strings
        detokenizer = functools.partial(
            IncrementalDetokenizer, tokenizer, self._prompt, stops, include_stop=self._params.include_stop_str_in_output
        )
        shows = None if self._params.skip_special_tokens else bool
        self._detokenizer = detokenizer(shows) if tokenizer.present and self._params.detokenize else None
        self._adapter_version = request.adapter.ordinal if request.adapter else None
        self._parser: ReplyParser | None = None
        self._error: RequestError | None = None  # it comes in place of the first output, so that it fails no other
        try:
            self._parser = request.make_parser() if request.make_parser else None
        except RequestError as error:
            self._error = error
        self._marked = self._parser and detokenizer(shows or self._parser.reads)  # the text with the parser's markers
        self._num_tokens = 0
        self._stop_reason: str | int | None = None
        self._incremental = streaming or bool(stops)
        self._finished = False
        self._prompt_logprobs: list[float] | None = None if self._params.prompt_logprobs is None else []
        self._prompt_top_logprobs: list[dict[int, float]] | None = [] if self._params.prompt_logprobs else None
        self._clear()

    def __call__(self, output: EngineCoreOutput) -> None:
        if self._finished:
            return
        try:
            result = output.error or self._error or self._process(output)
        except RequestError as error:
            result = error
        except Exception as error:  # it fails this request alone
            result = TpRuntimeError(f"the request's output could not be made: {error!r}")
            result.__cause__ = error
        if result is None:
            return
        self._finished = isinstance(result, Exception) or result.finish_reason is not None
        if self._finished and not (output.finish_reason or output.error):
            self._abort([output.request])
        self._deliver(result)

    def _process(self, output: EngineCoreOutput) -> Completion | None:
        reason = output.finish_reason
        if output.token_id is not None:
            reason = self._add_token(output)
        elif output.logprob is not None:
            self._add_prompt_logprob(output.logprob, output.top_logprobs)
        return self._take_completion(reason) if reason or (self._streaming and self._token_ids) else None

    def _add_prompt_logprob(self, logprob: float, top_logprobs: dict[int, float] | None) -> None:
        if self._prompt_logprobs is not None:
            self._prompt_logprobs.append(logprob)
        if self._prompt_top_logprobs is not None:
            self._prompt_top_logprobs.append(top_logprobs or {})

    def _add_token(self, output: EngineCoreOutput) -> FinishReason | None:
        assert output.token_id is not None and output.logprob is not None
        self._token_ids.append(output.token_id)
        self._logprobs.append(output.logprob)
        if output.top_logprobs:
            self._top_logprobs.append(output.top_logprobs)
        self._num_tokens += 1
        self._num_accepted_tokens += output.accepted
        reason = output.finish_reason
        if reason == "stop" and output.token_id in (self._params.stop_token_ids or ()):
            self._stop_reason = output.token_id
        if not self._detokenizer or not (self._incremental or reason):
            return reason
        new = [output.token_id] if self._incremental else self._token_ids
        arguments = new, reason is not None, reason == "stop", self._num_tokens > self._params.min_tokens
        self._text += self._detokenizer.push(*arguments)
        if self._marked:
            self._marked_text += self._marked.push(*arguments)
        self._stop_reason = self._detokenizer.stop_string or self._stop_reason
        return "stop" if self._detokenizer.stopped else reason

    def _parse(self, reason: FinishReason | None) -> Parsed | None:
        if not self._parser:
            return None
        end = self._tokenizer.special_spelling(self._token_ids[-1]) if reason == "stop" else ""
        return self._parser.feed(self._marked_text, reason is not None, end)

    def _take_completion(self, reason: FinishReason | None) -> Completion:
        parsed = self._parse(reason)
        completion = Completion(
            text=self._text,
            token_ids=self._token_ids,
            finish_reason=reason,
            logprobs=self._logprobs,
            top_logprobs=self._top_logprobs if self._params.logprobs else None,
            prompt_token_ids=self._prompt,
            prompt_logprobs=self._prompt_logprobs,
            prompt_top_logprobs=self._prompt_top_logprobs,
            stop_reason=self._stop_reason,
            adapter_version=self._adapter_version,
            num_accepted_tokens=self._num_accepted_tokens,
            content=parsed.content if parsed else None,
            reasoning=(parsed.reasoning or None) if parsed else None,
            tool_calls=parsed.tool_calls if parsed else [],
        )
        self._prompt_logprobs = self._prompt_top_logprobs = None
        self._clear()
        return completion

    def _clear(self) -> None:
        self._text = self._marked_text = ""
        self._num_accepted_tokens = 0
        self._token_ids: list[int] = []
        self._logprobs: list[float] = []
        self._top_logprobs: list[dict[int, float]] = []
