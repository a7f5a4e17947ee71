"""How many tokens a step may have while clients wait for the next token of a stream, or other tenants may come."""

from __future__ import annotations

import time
from collections.abc import Callable

TARGET_SECONDS = 0.033
_DECODE_STEPS = 3  # where decoding alone is slow, a step may take this many times as long
_BACKLOG_STEPS = 3.5  # with more prefill waiting than fits in these, steps grow, or first tokens would come ever later
_MAX_GROWTH = 2
# To which they may grow where another tenant may come, which waits for up to 2.3 steps:
SHARED_SECONDS, NAMED_TENANT_SECONDS = 0.066, 0.06
_MIN_LEAD, _LEAD_SHARE = 0.012, 0.3  # the seconds, or the share of a step, before whose end the next one is sent
_GRAIN = 256  # tokens; GEMMs are most efficient at multiples of it, and CUDA graphs exist for them
_FIRST_GUESS = 1024


class StepBudget:
    """Learns from the ranks' replies what a token costs, so it follows the model, the card and the contexts in use."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self._token_seconds = TARGET_SECONDS / _FIRST_GUESS
        self._decode_seconds = 0.0
        self._last_reply = 0.0

    def max_tokens(self, num_decodes: int, backlog: float, max_seconds: float | None = None) -> int:
        """`backlog` is the prompt tokens that are yet to run. It grows a step up to `max_seconds`, if given."""
        tokens = self._usual_tokens
        most = max_seconds / self._token_seconds if max_seconds else _MAX_GROWTH * tokens
        tokens = max(tokens, min(backlog / _BACKLOG_STEPS, most))
        return max(round(tokens / _GRAIN), num_decodes // _GRAIN + 1 + (num_decodes % _GRAIN > _GRAIN // 2)) * _GRAIN

    def delay(self, sent: float, num_tokens: int) -> float:
        """Seconds for which the step after this one can wait for newcomers, and still reach the ranks in time."""
        seconds = num_tokens * self._token_seconds
        return max(sent, self._last_reply) + seconds - max(_MIN_LEAD, _LEAD_SHARE * seconds) - self.clock()

    def record(self, sent: float, num_tokens: int, num_sequences: int) -> None:
        """A step has been answered. It began when it was sent, or when the one before it ended."""
        began, self._last_reply = max(sent, self._last_reply), self.clock()
        seconds = self._last_reply - began
        if num_tokens == num_sequences:
            self._decode_seconds += (seconds - self._decode_seconds) / 16
        elif num_tokens >= min(_FIRST_GUESS, self._usual_tokens) / 2:  # the time of a small step is mostly fixed
            self._token_seconds += (seconds / num_tokens - self._token_seconds) / 4

    @property
    def _usual_tokens(self) -> float:
        return max(TARGET_SECONDS, _DECODE_STEPS * self._decode_seconds) / self._token_seconds
