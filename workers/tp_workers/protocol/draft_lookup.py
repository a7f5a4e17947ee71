"""The suffix search for draft tokens. The driver and the ranks both run it, and must get the same tokens.

Token ids are kept as the code points of a `str`. Its `rfind` is the search, so there is no index to build.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

MAX_MATCH = 8  # tokens; a longer one predicts little better
END = chr(0x10FFFF)  # of an answer
_FIRST_CODE = 0x10000  # past the surrogates, which a message cannot hold
MAX_VOCAB_SIZE = 1_000_000


class Match(NamedTuple):
    end: int
    length: int


def as_text(token_ids: Sequence[int]) -> str:
    return "".join([chr(_FIRST_CODE + token_id) for token_id in token_ids])


def longest_match(source: str, text: str, min_length: int = 1) -> Match | None:
    """The latest of the longest places in `source` that equal the end of `text`, and that something follows."""
    match, end = None, max(len(source) - 1, 0)
    for length in range(min_length, min(MAX_MATCH, len(text)) + 1):
        if (start := source.rfind(text[-length:], 0, end)) < 0:
            break
        match = Match(end := start + length, length)
    return match


def continuation(source: str, start: int) -> Iterator[int]:
    """Up to the end of that answer. Text that is still being written is taken to repeat."""
    for index in itertools.cycle(range(start, len(source))):
        if source[index] == END:
            return
        yield ord(source[index]) - _FIRST_CODE


class DraftLookup(msgspec.Struct, frozen=True):
    """A request's draft tokens, as a function of what the step before samples."""

    row: int  # of that step, with the request's next token
    pending: list[int]  # the draft tokens that it verifies
    guess: list[int]  # the driver's, from that next token on
    text: str  # ends with the tokens before it
    num_tokens: int

    def token_ids(self, sampled: Sequence[int]) -> list[int]:
        """For the `num_tokens` positions after the next token's; fewer if nothing matches."""
        known = [sampled[self.row]]
        while len(known) <= len(self.pending) and known[-1] == self.pending[len(known) - 1]:
            known.append(sampled[self.row + len(known)])
        if self.guess[: len(known)] == known:
            known = self.guess[: 1 + self.num_tokens]
        text = self.text + as_text(known)
        if (missing := 1 + self.num_tokens - len(known)) and (match := longest_match(text, text)):
            known += itertools.islice(continuation(text, match.end), missing)
        return known[1:]


def looked_up(lookups: Sequence[DraftLookup], sampled: Sequence[int]) -> list[int]:
    """All their tokens in turn, each padded to its number."""
    return [token for one in lookups for token in (one.token_ids(sampled) + [0] * one.num_tokens)[: one.num_tokens]]
