"""Turns sampled tokens into text as they come, and finds stop strings in it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from tp_runtime.tokenizer import Tokenizer, Utf8Decoder


class IncrementalDetokenizer:
    """Decodes token by token. It holds back half a character, and text that may turn out to begin a stop string.

    Stop strings are matched with special tokens spelled out, but the text that it returns has only those that `shows`
    accepts.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str],
        shows: Callable[[str], bool] | None = None, include_stop: bool = False,
    ) -> None:  # fmt: skip
        self._tokenizer, self._stops, self._shows, self._include_stop = tokenizer, stops, shows, include_stop
        self._begun = any(map(tokenizer.token_bytes, reversed(prompt)))
        self._decoder = Utf8Decoder()
        self._held = ""
        self._visible: list[bool] = []  # for each character of `_held`: False in a special token that is left out
        self.stop_string: str | None = None  # the one that it found

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def push(self, ids: Sequence[int], last: bool, ended: bool = False, may_stop: bool = True) -> str:
        """The text that is now certain. With `ended`, the last id is a stop token, which adds no text."""
        spell = self._tokenizer.token_bytes if self._begun else self._spell_from_start
        ids, end = (ids[:-1], ids[-1]) if ended and not self._include_stop else (ids, None)
        if not (self._stops or self._shows):
            return self._decoder.decode(b"".join(map(spell, ids)), last)
        searched = len(self._held)
        for token in ids:
            self._hold(self._decoder.decode(spell(token)), visible=True)
            if special := self._tokenizer.special_spelling(token):
                self._hold(special, visible=bool(self._shows and self._shows(special)))
        if end is not None:  # a special one may still complete a stop string
            self._hold(self._tokenizer.special_spelling(end), visible=False)
        self._hold(self._decoder.decode(b"", last), visible=True)
        held = self._held
        starts = ((held.find(stop, max(searched - len(stop) + 1, 0)), stop) for stop in self._stops)
        if may_stop and (found := [(at, stop) for at, stop in starts if at >= 0]):
            at, self.stop_string = min(found)
            return self._release(at + len(self.stop_string) * self._include_stop)
        if last or not self._stops:
            return self._release(len(held))
        begins = (at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in self._stops))
        return self._release(next(begins, len(held)))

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
