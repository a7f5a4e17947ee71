"""Chooses a step's draft tokens. A draft token is accepted exactly when the row before it sampled it.

A step is made while the one before still verifies, so it begins as if that one accepted nothing. It then *carries*
those drafts: it runs their positions again, on placeholders for what the earlier step samples there. Wherever the
earlier step stops accepting, the later one has a row that goes on from there. New drafts follow the carried rows.

The driver must guess past tokens that it has not seen. So in a small batch it sends a `DraftLookup` instead, and the
ranks draft when those tokens have been sampled.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tp_plugins.metadata import Limits
from tp_runtime.core.request import Request
from tp_runtime.core.step import Drafts, InFlightStep, placeholder
from tp_runtime.core.suffix_drafter import Histories, SuffixDrafter
from tp_workers.protocol.draft_lookup import DraftLookup

_COSTLY_ROWS = 64  # in a step of so many tokens, a draft token pays if it is right half of the time
_MIN_PROBABILITY, _MIN_PROBABILITY_WITH_EXPERTS = 0.08, 0.5  # there, each row reads further weights
_MIN_GAIN = 1 / 16  # of a step's tokens; fewer drafts would only take it to a larger CUDA graph
_MAX_LOOKUPS, _LOOKUP_TOKENS = 16, 16384  # of a step, since the GPU waits while the ranks search
_MIN_HIT_RATE = 0.12  # below which that wait does not pay
_DECAY = 0.6  # from the chance of one token of a draft that is yet to be looked up, to that of the next

Reserve = Callable[[Request, int], bool]  # finds KV blocks for so many draft tokens


@dataclass(frozen=True)
class DraftPolicy:
    max_tokens: int  # of one draft
    has_experts: bool
    vocab_size: int


class _Proposal(NamedTuple):
    request: Request
    guess: list[int]  # from the first token that the ranks have not reported
    num_carried: int
    num_new: int  # the last ones of `guess`
    num_looked_up: int  # rows, in place of those two
    gain: float  # the new tokens that are likely to be accepted


class Speculator:
    """`forced_token_ids` gives the tokens with which a request's grammar must go on."""

    def __init__(self, policy: DraftPolicy, limits: Limits, forced_token_ids: Callable[[Request], list[int]]) -> None:
        self._policy, self._limits, self._forced_token_ids = policy, limits, forced_token_ids
        self._drafters: dict[Request, SuffixDrafter] = {}
        self.histories = Histories()
        self.num_draft_tokens = self.num_accepted_tokens = 0

    def propose(self, scheduled: Mapping[Request, int], previous: InFlightStep | None, reserve: Reserve) -> Drafts:
        """Drafts take the room that the step has left. Those of `previous` that it cannot carry are withdrawn."""
        num_tokens = sum(scheduled.values())
        room = min(self._limits.sequences - len(scheduled), self._limits.tokens - num_tokens)
        pending = previous.drafts.token_ids if previous else {}
        decoding = [request for request in scheduled if request.is_decoding] if room > 0 else []
        proposals = [one for request in decoding if (one := self._proposal(request, pending.get(request), num_tokens))]
        proposals.sort(key=lambda proposal: -proposal.gain)
        drafts = Drafts({}, {})
        if previous:
            room = self._carry(drafts, proposals, previous, room, reserve)
            for request in pending.keys() & scheduled:
                del pending[request][len(drafts.token_ids.get(request, ())) :]
            self._add_lookups(drafts, proposals, previous)
        if sum(proposal.gain for proposal in proposals) >= _MIN_GAIN * len(scheduled):
            _add_new_tokens(drafts, proposals, room, reserve)
        return drafts

    def settle(
        self, step: InFlightStep, accepted: Mapping[Request, int], sampled: Sequence[int],
        following: InFlightStep | None,
    ) -> None:  # fmt: skip
        """Once `step` is verified, find each request's first new row in `following`, and the draft after it."""
        self.num_draft_tokens += sum(map(len, step.drafts.token_ids.values()))
        self.num_accepted_tokens += sum(accepted.values())
        if not following:
            return
        for request, draft in following.drafts.token_ids.items():
            num_accepted = accepted.get(request, 0)
            following.sampling[request] += num_accepted
            request.token_ids[-1] = placeholder(following.sampling[request])
            if lookup := following.drafts.lookups.get(request):
                draft[:] = lookup.token_ids(sampled)[num_accepted:][: self._policy.max_tokens]
            else:
                del draft[: num_accepted if num_accepted == len(step.drafts.token_ids.get(request, ())) else None]

    def finish_request(self, request: Request) -> None:
        if self._drafters.pop(request, None):
            self.histories.add(request)

    @staticmethod
    def _carry(drafts: Drafts, proposals: list[_Proposal], previous: InFlightStep, room: int, reserve: Reserve) -> int:
        """Gives the room that is left."""
        for proposal in proposals:
            request, count = proposal.request, min(proposal.num_looked_up or proposal.num_carried, room)
            if count and reserve(request, count):
                first = previous.sampling[request] + 1
                drafts.token_ids[request] = list(map(placeholder, range(first, first + count)))
                room -= count
        return room

    def _add_lookups(self, drafts: Drafts, proposals: list[_Proposal], previous: InFlightStep) -> None:
        chosen = [one for one in proposals if one.num_looked_up and one.request in drafts.token_ids]
        first = self._limits.sequences
        for request, guess, *_ in chosen:
            count, pending = len(drafts.token_ids[request]), list(previous.drafts.token_ids.get(request, ()))
            text = self._drafters[request].recent_text(_LOOKUP_TOKENS // len(chosen))
            drafts.lookups[request] = DraftLookup(previous.sampling[request], pending, guess, text, count)
            drafts.token_ids[request] = list(map(placeholder, range(first, first + count)))
            first += count

    def _proposal(self, request: Request, pending: list[int] | None, step_tokens: int) -> _Proposal | None:
        """A pending draft is carried as far as it is still the best guess."""
        row_cost = step_tokens / (step_tokens + _COSTLY_ROWS)  # as the chance at which a draft token pays
        if self._policy.has_experts:
            row_cost = max(row_cost, _MIN_PROBABILITY_WITH_EXPERTS)
        least, drafter = max(row_cost, _MIN_PROBABILITY), self._drafter(request)
        guesses = drafter.guesses(least)
        if request.grammar:
            guesses = self._after_forced(self._forced_token_ids(request), guesses)
        most, num_positions = self._policy.max_tokens, request.max_num_tokens - 1 - len(request.token_ids)
        guess: list[int] = []
        num_carried = num_looked_up = 0
        if request.has_placeholders:  # the first guess that is no pending draft is for a token that needs none
            for token_id, _ in guesses:
                guess.append(token_id)
                if num_carried == num_positions or guess != (pending or [])[: len(guess)]:
                    break
                num_carried += 1
        new = list(itertools.islice(guesses, min(most, num_positions - num_carried)))
        if request.has_placeholders and step_tokens <= _MAX_LOOKUPS and drafter.hit_rate >= max(least, _MIN_HIT_RATE):
            worthwhile = sum(drafter.hit_rate * _DECAY**index >= row_cost for index in range(min(most, num_positions)))
            num_looked_up = max(num_carried + len(new), worthwhile)
        if not (new or num_carried or num_looked_up):
            return None
        guess += (token_id for token_id, _ in new)
        return _Proposal(request, guess, num_carried, len(new), num_looked_up, sum(chance for _, chance in new))

    def _drafter(self, request: Request) -> SuffixDrafter:
        if drafter := self._drafters.get(request):
            drafter.extend(request.token_ids[drafter.num_tokens : request.num_tokens])
        else:
            known = request.token_ids[: request.num_tokens]
            drafter = self._drafters[request] = SuffixDrafter(known, self.histories.of(request))
        return drafter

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


def _add_new_tokens(drafts: Drafts, proposals: list[_Proposal], room: int, reserve: Reserve) -> None:
    for request, guess, num_carried, num_new, num_looked_up, _ in proposals:
        carried, new = drafts.token_ids.get(request, []), guess[len(guess) - num_new :][:room]
        if new and not num_looked_up and len(carried) == num_carried and reserve(request, len(carried + new)):
            drafts.token_ids[request] = carried + new
            room -= len(new)
