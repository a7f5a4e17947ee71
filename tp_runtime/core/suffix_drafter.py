"""Guesses a request's next tokens from where its latest ones occurred before (after Oliaro et al., SuffixDecoding).

Token ids are kept as the code points of a `str`. Its `rfind` is the suffix search, so there is no index to build.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Sequence

from tp_runtime.adapters.version import AdapterVersion
from tp_runtime.core.request import Request

HISTORY_TOKENS = 1 << 15  # the latest of one history; a search reads them all
TOTAL_HISTORY_TOKENS = 1 << 24  # of all histories, at 4 bytes each
_OVERHEAD = 256  # of a history, in tokens
_END = chr(0x10FFFF)  # of an answer; no vocabulary is that large
# The chance that a match of each length predicts the next token, until a request's own record outweighs it.
_PRIOR = (0.0, 0.25, 0.45, 0.55, 0.65, 0.7, 0.75, 0.8, 0.9)
_MAX_MATCH = len(_PRIOR) - 1
_LEARNING_RATE = 1 / 16


def _as_text(token_ids: Sequence[int]) -> str:
    return "".join(map(chr, token_ids))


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
        key, first = _key(request), max(request.num_prompt_tokens - _MAX_MATCH, 0)
        text = self._remove(key) + _as_text(request.token_ids[first : request.num_tokens]) + _END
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
        self._text, self._history = _as_text(token_ids), history
        self._rates = list(_PRIOR)
        self._in_history, self._next, self._length = False, 0, 0  # of the match

    @property
    def num_tokens(self) -> int:
        return len(self._text)

    def extend(self, token_ids: Sequence[int]) -> None:
        self._text += (new := _as_text(token_ids))
        source = self._history if self._in_history else self._text
        for token in new:
            if not self._length:
                return
            right = source[self._next] == token
            self._rates[self._length] += _LEARNING_RATE * (right - self._rates[self._length])
            self._next, self._length = self._next + 1, min(self._length + 1, _MAX_MATCH) if right else 0

    def guesses(self, min_probability: float) -> Iterator[tuple[int, float]]:
        """The next tokens, each with the chance that all up to it are right, while that is high enough."""
        if self._length < _MAX_MATCH:
            self._search(min_probability)
        if not (length := self._length):
            return
        source, at, probability = self._history if self._in_history else self._text, self._next, 1.0
        while (probability := probability * self._rates[length]) >= min_probability and source[at] != _END:
            yield ord(source[at]), probability
            at, length = at + 1 if at + 1 < len(source) else self._next, min(length + 1, _MAX_MATCH)

    def _search(self, min_probability: float) -> None:
        """For a longer match than the present one. The latest wins, and the request's own text before the history."""
        length = self._length + 1
        while length < _MAX_MATCH and self._rates[length] < min_probability:
            length += 1
        for in_history, source in enumerate((self._text, self._history)):
            end = len(source) - 1
            while length <= _MAX_MATCH and end > 0 and (start := source.rfind(self._text[-length:], 0, end)) >= 0:
                if length > len(self._text):
                    return
                end = start + length
                self._in_history, self._next, self._length = bool(in_history), end, length
                length += 1
