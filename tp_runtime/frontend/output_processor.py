"""Turns what the engine core reports of a request into `Completion`s."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tp_plugins.errors import TpRuntimeError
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
        self._detokenizer = IncrementalDetokenizer(tokenizer, self._prompt, stops) if tokenizer.present else None
        self._incremental = streaming or bool(stops)
        self._finished = False
        self._prompt_logprobs: list[float] | None = None if self._params.prompt_logprobs is None else []
        self._prompt_top_logprobs: list[dict[int, float]] | None = [] if self._params.prompt_logprobs else None
        self._clear()

    def __call__(self, output: EngineCoreOutput) -> None:
        if self._finished:
            return
        try:
            result = output.error or self._process(output)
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
        reason = output.finish_reason
        if not self._detokenizer or not (self._incremental or reason):
            return reason
        new = [output.token_id] if self._incremental else self._token_ids
        if reason == "stop" and self._tokenizer.token_bytes(output.token_id):
            new = new[:-1]  # an end token adds no text; a special one has none, and may complete a stop string
        self._text += self._detokenizer.push(new, reason is not None)
        return "stop" if self._detokenizer.stopped else reason

    def _take_completion(self, reason: FinishReason | None) -> Completion:
        completion = Completion(
            text=self._text,
            token_ids=self._token_ids,
            finish_reason=reason,
            logprobs=self._logprobs,
            top_logprobs=self._top_logprobs if self._params.logprobs else None,
            prompt_token_ids=self._prompt,
            prompt_logprobs=self._prompt_logprobs,
            prompt_top_logprobs=self._prompt_top_logprobs,
        )
        self._prompt_logprobs = self._prompt_top_logprobs = None
        self._clear()
        return completion

    def _clear(self) -> None:
        self._text = ""
        self._token_ids: list[int] = []
        self._logprobs: list[float] = []
        self._top_logprobs: list[dict[int, float]] = []
