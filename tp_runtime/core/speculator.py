"""Chooses a step's draft tokens. A draft is accepted exactly when it is the token that was sampled before it.

A step is made while the one before still verifies, so it begins as if that one accepted nothing. It then *carries*
those drafts: it runs their positions again, on placeholders for what the earlier step samples there. Wherever the
earlier step stops accepting, the later one has a row that goes on from there. New drafts follow the carried rows.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tp_plugins.metadata import Limits
from tp_runtime.core.request import Request
from tp_runtime.core.step import InFlightStep, placeholder
from tp_runtime.core.suffix_drafter import Histories, SuffixDrafter

_COSTLY_ROWS = 64  # in a step of so many tokens, a draft pays if it is right half of the time
_MIN_PROBABILITY, _MIN_PROBABILITY_WITH_EXPERTS = 0.08, 0.5  # there, each row reads further weights
_MIN_GAIN = 1 / 16  # of a step's tokens; fewer drafts would only take it to a larger CUDA graph

Reserve = Callable[[Request, int], bool]  # finds KV blocks for so many draft tokens


class _Proposal(NamedTuple):
    request: Request
    num_carried: int
    token_ids: list[int]
    gain: float  # the tokens that are likely to be accepted


@dataclass(frozen=True)
class DraftPolicy:
    max_tokens: int  # of one draft
    has_experts: bool
    vocab_size: int


class Speculator:
    """`forced_token_ids` gives the tokens with which a request's grammar must go on."""

    def __init__(self, policy: DraftPolicy, limits: Limits, forced_token_ids: Callable[[Request], list[int]]) -> None:
        self._policy, self._limits, self._forced_token_ids = policy, limits, forced_token_ids
        self._drafters: dict[Request, SuffixDrafter] = {}
        self.histories = Histories()
        self.num_draft_tokens = self.num_accepted_tokens = 0

    def propose(
        self, scheduled: Mapping[Request, int], previous: InFlightStep | None, reserve: Reserve
    ) -> dict[Request, list[int]]:
        """Drafts take the room that the step has left. Those of `previous` that it cannot carry are withdrawn."""
        num_tokens = sum(scheduled.values())
        room = min(self._limits.sequences - len(scheduled), self._limits.tokens - num_tokens)
        least = _MIN_PROBABILITY_WITH_EXPERTS if self._policy.has_experts else _MIN_PROBABILITY
        least = max(least, num_tokens / (num_tokens + _COSTLY_ROWS))
        pending = previous.drafts if previous else {}
        decoding = [request for request in scheduled if request.is_decoding] if room > 0 else []
        proposals = [one for request in decoding if (one := self._proposal(request, pending.get(request, []), least))]
        proposals.sort(key=lambda proposal: -proposal.gain)
        drafts: dict[Request, list[int]] = {}
        for request, num_carried, _, _ in proposals:
            if previous and (count := min(num_carried, room)) and reserve(request, count):
                drafts[request] = [placeholder(previous.sampling[request] + 1 + index) for index in range(count)]
                room -= count
        for request in pending.keys() & scheduled:
            del pending[request][len(drafts.get(request, ())) :]
        if sum(proposal.gain for proposal in proposals) >= _MIN_GAIN * len(scheduled):
            for request, num_carried, token_ids, _ in proposals:
                carried, new = drafts.get(request, []), token_ids[:room]
                if new and len(carried) == num_carried and reserve(request, num_carried + len(new)):
                    drafts[request] = carried + new
                    room -= len(new)
                    self.num_draft_tokens += len(new)
        return drafts

    def finish_request(self, request: Request) -> None:
        if self._drafters.pop(request, None):
            self.histories.add(request)

    def _proposal(self, request: Request, pending: list[int], least: float) -> _Proposal | None:
        """A pending draft is carried as far as it is still the best guess."""
        most, in_flight = self._policy.max_tokens, int(request.has_placeholders)
        num_positions = request.max_num_tokens - 1 - len(request.token_ids)
        guesses = self._guesses(request, least)
        num_carried = 0
        if in_flight:  # the first guess that is no pending draft is for a token that needs none
            for token_id, _ in guesses:
                if num_carried == min(len(pending), num_positions) or token_id != pending[num_carried]:
                    break
                num_carried += 1
        new = list(itertools.islice(guesses, min(most, num_positions - num_carried)))
        if not (new or num_carried):
            return None
        return _Proposal(request, num_carried, [token_id for token_id, _ in new], sum(chance for _, chance in new))

    def _guesses(self, request: Request, least: float) -> Iterator[tuple[int, float]]:
        """From the first token that the ranks have not reported."""
        if drafter := self._drafters.get(request):
            drafter.extend(request.token_ids[drafter.num_tokens : request.num_tokens])
        else:
            known = request.token_ids[: request.num_tokens]
            drafter = self._drafters[request] = SuffixDrafter(known, self.histories.of(request))
        guesses = drafter.guesses(least)
        return self._after_forced(self._forced_token_ids(request), guesses) if request.grammar else guesses

    def _after_forced(self, forced: list[int], guesses: Iterator[tuple[int, float]]) -> Iterator[tuple[int, float]]:
        agrees, given = True, 1.0
        for token_id in forced:
            if token_id >= self._policy.vocab_size:  # a tokenizer may have more ids than the model
                return
            guess, given = next(guesses, (None, 1.0))
            agrees &= guess == token_id
            yield token_id, 1.0
        if agrees:
            yield from ((token_id, chance / given) for token_id, chance in guesses)


def settle(following: InFlightStep, request: Request, num_carried: int, num_accepted: int) -> None:
    """Once the step before it has been verified, find the row of `following` that samples the request's next token."""
    row = following.sampling[request] = following.sampling[request] + num_accepted
    request.token_ids[-1] = placeholder(row)
    del following.drafts[request][: num_carried if num_accepted == num_carried else None]
