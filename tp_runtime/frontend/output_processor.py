"""Turns a request's tokens into `Completion`s."""

from __future__ import annotations

from collections.abc import Callable

from tp_runtime.frontend.detokenizer import IncrementalDetokenizer
from tp_runtime.outputs import Completion, FinishReason
from tp_runtime.sampling_params import SamplingParams
from tp_runtime.tokenizer import Tokenizer

Deliver = Callable[[Completion | Exception], None]


class OutputProcessor:
    """A request's listener. It delivers one completion at the end or, streaming, one for each token."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], params: SamplingParams, deliver: Deliver, streaming: bool
    ) -> None:
        self._prompt, self._params, self._deliver, self._streaming = prompt, params, deliver, streaming
        self._stream = IncrementalDetokenizer(tokenizer, prompt, params._stop_strings) if tokenizer.present else None
        self._stepwise = streaming or bool(params.stop)
        self._reason: FinishReason = "length"
        self._scores: list[float] | None = None if params.prompt_logprobs is None else []
        self._score_tops: list[dict[int, float]] | None = [] if params.prompt_logprobs else None
        self._clear()

    def scored(self, logprob: float, top_logprobs: dict[int, float] | None) -> None:
        if self._scores is not None:
            self._scores.append(logprob)
        if self._score_tops is not None:
            self._score_tops.append(top_logprobs or {})

    def generated(
        self, token: int, logprob: float, top_logprobs: dict[int, float] | None, last: FinishReason | None
    ) -> bool:
        self._ids.append(token)
        self._logprobs.append(logprob)
        if top_logprobs:
            self._tops.append(top_logprobs)
        if self._stream and (self._stepwise or last):
            fresh = [token] if self._stepwise else self._ids
            self._text += self._stream.push(fresh[:-1] if last == "stop" else fresh, last is not None)
            last = "stop" if self._stream.stopped else last
        if last:
            self._reason = last
        elif self._streaming:
            self._flush(None)
        return last is not None

    def finished(self) -> None:
        self._flush(self._reason)

    def failed(self, error: Exception) -> None:
        self._deliver(error)

    def _clear(self) -> None:
        self._text = ""
        self._ids: list[int] = []
        self._logprobs: list[float] = []
        self._tops: list[dict[int, float]] = []

    def _flush(self, reason: FinishReason | None) -> None:
        completion = Completion(
            text=self._text,
            token_ids=self._ids,
            finish_reason=reason,
            logprobs=self._logprobs,
            top_logprobs=self._tops if self._params.logprobs else None,
            prompt_token_ids=self._prompt,
            prompt_logprobs=self._scores,
            prompt_top_logprobs=self._score_tops,
        )
        self._scores = self._score_tops = None
        self._clear()
        self._deliver(completion)
