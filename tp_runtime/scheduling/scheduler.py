"""Continuous batching with chunked prefill, one step ahead of the ranks."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from tp_plugins.batch import Sequences
from tp_plugins.errors import AdapterError
from tp_runtime.adapters.residency import Residency
from tp_runtime.options import Options
from tp_runtime.plan import Plan
from tp_runtime.results import FinishReason
from tp_runtime.scheduling.blocks import Blocks
from tp_runtime.scheduling.request import Request
from tp_workers.adapter_messages import Staged
from tp_workers.messages import Choice, Command, Reply, Sampled, Step

STEPS_IN_FLIGHT = 2  # a placeholder can name only the previous step's tokens


@dataclass(frozen=True)
class Flight:
    """A step that has been sent: its requests, and whose each of its rows is."""

    requests: list[Request]
    generating: list[Request]
    scoring: list[Request]


class Scheduler:
    """First come, first served. When the cache is full, the newest request gives up its blocks and waits again."""

    def __init__(self, plan: Plan, options: Options, blocks: int, send: Callable[[Command], None]) -> None:
        self._limits, self.blocks = plan.limits, Blocks(blocks)
        self.residency = Residency(options.max_loras, len(plan.builds), send)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.flights: deque[Flight] = deque()
        self.preemptions = 0

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def schedule(self) -> Step | None:
        if len(self.flights) >= STEPS_IN_FLIGHT:
            return None
        counts: dict[Request, int] = {}
        preemptions = self.preemptions
        budget = self._continue(counts)
        if preemptions == self.preemptions:
            self._admit(counts, budget)
        return self._step(counts) if counts else None

    @property
    def expects_reply(self) -> bool:
        return bool(self.flights) or self.residency.loading

    def hear(self, rank: int, reply: Reply) -> None:
        if isinstance(reply, Sampled):
            self._acknowledge(reply)
        elif isinstance(reply, Staged):
            self.residency.staged(reply)

    def _acknowledge(self, sampled: Sampled) -> None:
        flight = self.flights.popleft()
        for index, request in enumerate(flight.scoring, len(flight.generating)):
            if not request.ended:
                request.scores_known += 1
                request.listener.scored(sampled.logprobs[index], sampled.alternatives.get(index))
                if request.scores_known == request.to_score and request.limit == request.prompt_length:
                    self.end(request)
        for index, request in enumerate(flight.generating):
            if not request.ended:
                token = request.tokens[request.known] = sampled.tokens[index]
                request.known += 1
                last: FinishReason | None = None
                if token in request.stop_ids or request.known == request.limit:
                    last = "stop" if token in request.stop_ids else "length"
                if request.listener.generated(token, sampled.logprobs[index], sampled.alternatives.get(index), last):
                    self.end(request)

    def end(self, request: Request, error: Exception | None = None) -> None:
        if request.ended:
            return
        request.ended = True
        if request.blocks:
            self._vacate(request)
        else:
            self.waiting.remove(request)
            if request.adapter:
                self.residency.abandon(request.adapter)
        if error:
            request.listener.failed(error)
        else:
            request.listener.finished()

    def unfinished(self) -> list[Request]:
        return [*self.running, *self.waiting]

    def _continue(self, counts: dict[Request, int]) -> int:
        """Give running requests their tokens, the oldest first, and return the budget that is left."""
        budget, index = self._limits.tokens, 0
        while index < len(self.running) and budget:
            request = self.running[index]
            count = min(request.wanted, budget)
            if not self.blocks.grow(request, request.computed + count):
                self._preempt(self.running[-1])
                continue
            if count:
                counts[request] = count
            budget, index = budget - count, index + 1
        return budget

    def _admit(self, counts: dict[Request, int], budget: int) -> None:
        """Requests may overtake one whose adapter is on its way, but not one that waits for a slot or for blocks."""
        for request in list(itertools.islice(self.waiting, self._limits.sequences - len(self.running))):
            if not budget or request.known < len(request.tokens):
                return
            if request.adapter:
                try:
                    slot = self.residency.acquire(request.adapter)
                except AdapterError as error:
                    self.end(request, error)
                    continue
                if slot is None:
                    if self.residency.has_slot(request.adapter):
                        continue
                    return
                request.slot = slot
            # Some room stays for the running requests to grow, or this one would be preempted at once.
            if not self.blocks.grow(request, request.wanted, spare=len(self.running) // 2):
                if request.adapter:
                    self.residency.release(request.adapter)
                return
            self.waiting.remove(request)
            self.running.append(request)
            counts[request] = min(request.wanted, budget)
            budget -= counts[request]

    def _preempt(self, request: Request) -> None:
        self._vacate(request)
        request.computed = 0
        self.waiting.appendleft(request)
        self.preemptions += 1

    def _vacate(self, request: Request) -> None:
        self.running.remove(request)
        self.blocks.release(request)
        if request.adapter:
            self.residency.release(request.adapter)

    def _step(self, counts: dict[Request, int]) -> Step:
        flight = Flight(sorted(counts, key=lambda request: request.slot), [], [])
        sequences = Sequences([], [], [], [], [])
        rows: list[int] = []
        choices: dict[int, Choice] = {}
        scores: list[tuple[int, Choice]] = []
        for request in flight.requests:
            start, first_row = request.computed, len(sequences.tokens)
            stop = request.computed = start + counts[request]
            sequences.tokens.extend(request.tokens[start:stop])
            sequences.counts.append(stop - start)
            sequences.starts.append(start)
            sequences.slots.append(request.slot)
            sequences.blocks.append(request.blocks)
            while request.scores_sent < min(stop, request.to_score):
                position, alternatives = request.scores_sent, int(request.params.prompt_logprobs or 0)
                choice = Choice(forced=request.tokens[position + 1], alternatives=alternatives)
                scores.append((first_row + position - start, choice))
                flight.scoring.append(request)
                request.scores_sent += 1
            if stop == len(request.tokens):
                if not request.plain:
                    choices[len(rows)] = request.choice()
                request.tokens.append(-1 - len(rows))
                rows.append(len(sequences.tokens) - 1)
                flight.generating.append(request)
        choices.update(enumerate((choice for _, choice in scores), len(rows)))
        self.flights.append(flight)
        return Step(sequences, rows + [row for row, _ in scores], choices)
