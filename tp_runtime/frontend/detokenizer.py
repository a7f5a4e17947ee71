"""Turns sampled tokens into text as they come, and finds stop strings in it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tp_runtime.tokenizer import Tokenizer, Utf8Decoder


class IncrementalDetokenizer:
    """Decodes token by token. It holds back half a character, and text that may turn out to begin a stop string.

    Stop strings are matched with special tokens spelled out, but the text that it returns omits them.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._begun = any(map(tokenizer.token_bytes, reversed(prompt)))
        self._decoder = Utf8Decoder()
        self._held = ""
        self._visible: list[bool] = []  # for each character of `_held`: False in a special token
        self.stopped = False

    def push(self, ids: Sequence[int], last: bool) -> str:
        """The text that is now certain."""
        spell = self._tokenizer.token_bytes if self._begun else self._spell_from_start
        if not self._stops:
            return self._decoder.decode(b"".join(map(spell, ids)), last)
        for token in ids:
            self._hold(self._decoder.decode(spell(token)), visible=True)
            self._hold(self._tokenizer.special_spelling(token), visible=False)
        self._hold(self._decoder.decode(b"", last), visible=True)
        held = self._held
        if found := [at for stop in self._stops if (at := held.find(stop)) >= 0]:
            self.stopped = True
            return self._release(min(found))
        return self._release(len(held) if last else min(_possible_start(held, stop) for stop in self._stops))

    def _hold(self, text: str, visible: bool) -> None:
        self._held += text
        self._visible += [visible] * len(text)

    def _release(self, count: int) -> str:
        text = "".join(itertools.compress(self._held[:count], self._visible))
        self._held, self._visible = self._held[count:], self._visible[count:]
        return text

    def _spell_from_start(self, token: int) -> bytes:
        data = self._tokenizer.token_bytes(token)
        if data and not self._begun:
            self._begun = True
            if data == b" " + self._tokenizer.decode([token]).encode():
                return data[1:]
        return data


def _possible_start(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
