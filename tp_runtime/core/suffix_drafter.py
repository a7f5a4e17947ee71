"""Guesses a request's next tokens from where its latest ones occurred before (after Oliaro et al., SuffixDecoding)."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Sequence

from tp_runtime.adapters.version import AdapterVersion
from tp_runtime.core.request import Request
from tp_workers.protocol.draft_lookup import END, MAX_MATCH, as_text, continuation, longest_match

HISTORY_TOKENS = 1 << 15  # the latest of one history; a search reads them all
TOTAL_HISTORY_TOKENS = 1 << 24  # of all histories, at 4 bytes each
_OVERHEAD = 256  # of a history, in tokens
# The chance that a match of each length predicts the next token, until a request's own record outweighs it.
_PRIOR = (0.0, 0.21, 0.4, 0.55, 0.65, 0.7, 0.75, 0.8, 0.9)
_SLACK = 0.1  # matches that fall just short are followed too, or their rate could never recover
_PRIOR_HIT_RATE = 0.27
_LEARNING_RATE, _HIT_LEARNING_RATE = 1 / 16, 1 / 32


class Histories:
    """Earlier answers, kept apart as prefixes are: by adapter version, tenant and `cache_salt`."""

    def __init__(self) -> None:
        self._texts: OrderedDict[tuple[int, bytes], str] = OrderedDict()  # the one that grew last is last
        self.num_tokens = 0

    def of(self, request: Request) -> str:
        return self._texts.get(_key(request), "")

    def add(self, request: Request) -> None:
        """Its answer, after the end of its prompt, which tells how answers begin."""
        if request.adapter and request.adapter.retired:
            return
        key, first = _key(request), max(request.num_prompt_tokens - MAX_MATCH, 0)
        text = self._remove(key) + as_text(request.token_ids[first : request.num_tokens]) + END
        text = self._texts[key] = text[-HISTORY_TOKENS:]
        self.num_tokens += len(text) + _OVERHEAD
        while self.num_tokens > TOTAL_HISTORY_TOKENS:
            self._remove(next(iter(self._texts)))

    def forget(self, adapter: AdapterVersion) -> None:
        for key in [key for key in self._texts if key[0] == adapter.number]:
            self._remove(key)

    def _remove(self, key: tuple[int, bytes]) -> str:
        if text := self._texts.pop(key, ""):
            self.num_tokens -= len(text) + _OVERHEAD
        return text


def _key(request: Request) -> tuple[int, bytes]:
    return request.adapter.number if request.adapter else -1, request.root_hash


class SuffixDrafter:
    """One request's. It follows a match while that holds, and learns how often matches of each length do."""

    def __init__(self, token_ids: Sequence[int], history: str) -> None:
        self._text, self._history = as_text(token_ids), history
        self._rates = list(_PRIOR)
        self._in_history, self._next, self._length = False, 0, 0  # of the match
        self.hit_rate = _PRIOR_HIT_RATE  # of the first guess, whatever the match

    @property
    def num_tokens(self) -> int:
        return len(self._text)

    def extend(self, token_ids: Sequence[int]) -> None:
        self._text += (new := as_text(token_ids))
        source = self._history if self._in_history else self._text
        for token in new:
            right = bool(self._length) and source[self._next] == token
            self.hit_rate += _HIT_LEARNING_RATE * (right - self.hit_rate)
            self._rates[self._length] += _LEARNING_RATE * (right - self._rates[self._length])
            self._next, self._length = self._next + 1, min(self._length + 1, MAX_MATCH) if right else 0
            if not right:
                return

    def guesses(self, min_probability: float) -> Iterator[tuple[int, float]]:
        """The next tokens, each with the chance that all up to it are right, while that is high enough."""
        self._search(min_probability)
        length, probability = self._length, 1.0
        for token_id in continuation(self._history if self._in_history else self._text, self._next) if length else ():
            if (probability := probability * self._rates[length]) < min_probability:
                return
            yield token_id, probability
            length = min(length + 1, MAX_MATCH)

    def recent_text(self, length: int) -> str:
        """The end of the history, and then the request's own."""
        missing = length - len(self._text)
        return self._history[-missing:] + self._text if missing > 0 else self._text[-length:]

    def _search(self, min_probability: float) -> None:
        """For a longer match than the present one. Of equal ones, the request's own wins."""
        length = self._length + 1
        while length < MAX_MATCH and self._rates[length] + _SLACK < min_probability:
            length += 1
        for in_history, source in ((False, self._text), (True, self._history)):
            if match := longest_match(source, self._text, length):
                self._in_history, (self._next, self._length), length = in_history, match, match.length + 1
