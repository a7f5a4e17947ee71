"""Turns sampled tokens into text as they come, and finds stop strings in it."""

from __future__ import annotations

from collections.abc import Sequence

from tp_runtime.tokenizer import Tokenizer, Utf8Decoder


class IncrementalDetokenizer:
    """Decodes token by token. It holds back half a character, and text that may turn out to begin a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._begun = any(map(tokenizer.token_bytes, reversed(prompt)))
        self._decoder = Utf8Decoder()
        self._held = ""
        self.stopped = False

    def push(self, ids: Sequence[int], last: bool) -> str:
        """The text that is now certain."""
        spell = self._tokenizer.token_bytes if self._begun else self._spell_from_start
        text = self._held + self._decoder.decode(b"".join(map(spell, ids)), last)
        if not self._stops:
            return text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        certain = len(text) if last else min(_possible_start(text, stop) for stop in self._stops)
        self._held = text[certain:]
        return text[:certain]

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
