"""Continuous batching with chunked prefill, one step ahead of the ranks."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from tp_plugins.batch import PAGE, Sequences
from tp_plugins.errors import AdapterError
from tp_runtime.adapters.version import Version
from tp_runtime.core.adapter_manager import Budget, Residency
from tp_runtime.core.kv_cache_manager import Blocks
from tp_runtime.core.request import Request
from tp_runtime.loader.executor_config import Plan
from tp_runtime.options import Options
from tp_runtime.outputs import FinishReason
from tp_workers.protocol.adapter_messages import Staged
from tp_workers.protocol.messages import Choice, Command, Reply, Sampled, Step

STEPS_IN_FLIGHT = 2  # a placeholder can name only the previous step's tokens
PATIENCE = 32  # steps for which the first request that waits for a slot lets others take up the resident adapters
_WINDOW = 4  # batches of the queue in which to look for those
_LOOKAHEAD = 64  # requests that cannot run yet, whose adapters are fetched meanwhile
_HOST_BYTES = 4 << 30


@dataclass(frozen=True)
class Flight:
    """A step that has been sent: its requests, and whose each of its rows is."""

    requests: list[Request]
    generating: list[Request]
    scoring: list[Request]


class Scheduler:
    """First come, first served. When the cache is full, the newest request gives up its blocks and waits again."""

    def __init__(self, plan: Plan, options: Options, blocks: int, send: Callable[[Command], None]) -> None:
        self._limits, self.blocks = plan.limits, Blocks(blocks, options.enable_prefix_caching)
        host_bytes = _HOST_BYTES if options.adapter_host_bytes is None else options.adapter_host_bytes
        budget = Budget(options.max_loras, plan.builds[0].adapter_bytes, host_bytes)
        self.residency = Residency(budget, len(plan.builds), send)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.flights: deque[Flight] = deque()
        self.preemptions = 0
        self._steps = 0
        self._settled = False  # nothing has happened since the queue was last searched in vain

    def add(self, request: Request) -> None:
        self.waiting.append(request)
        self._settled = False
        if request.adapter:
            self.residency.want(request.adapter, request)

    def retire(self, version: Version) -> None:
        self.residency.purge(version)
        self._settled = False

    def schedule(self) -> Step | None:
        if len(self.flights) >= STEPS_IN_FLIGHT:
            return None
        counts: dict[Request, int] = {}
        preemptions = self.preemptions
        budget = self._continue(counts)
        if preemptions == self.preemptions and not self._settled:
            self._admit(counts, budget)
            while not counts and not self._settled and not self.flights:  # requests failed, and no reply will come
                self._admit(counts, budget)
        return self._step(counts) if counts else None

    @property
    def expects_reply(self) -> bool:
        return bool(self.flights) or self.residency.loading

    def hear(self, rank: int, reply: Reply) -> None:
        if isinstance(reply, Sampled):
            self._acknowledge(reply)
        elif isinstance(reply, Staged):
            self._settled = False
            if failure := self.residency.staged(reply):
                for request in failure[0]:
                    self.end(request, failure[1])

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
        self._settled = False
        if request.adapter:
            self.residency.unwant(request.adapter, request)
            request.adapter = None  # whoever keeps the request must not keep the version's files
        if error:
            request.listener.failed(error)
        else:
            request.listener.finished()

    def unfinished(self) -> list[Request]:
        return [*self.running, *self.waiting]

    def _continue(self, counts: dict[Request, int]) -> int:
        """Give running requests their tokens, the oldest first, and return the budget that is left."""
        budget = self._limits.tokens
        for request in self.running:  # preemption shortens the list from its end
            count = len(request.tokens) - request.computed
            if count != 1 or len(request.tokens) >= request.limit:
                count = min(request.wanted, budget)
            if count and budget:
                if request.computed + count > len(request.blocks) * PAGE and not self._grow(request):
                    break
                counts[request] = count
                budget -= count
        return budget

    def _grow(self, request: Request) -> bool:
        while not self.blocks.grow(request):
            newest = self.running[-1]
            self._preempt(newest)
            if newest is request:
                return False
        return True

    def _admit(self, counts: dict[Request, int], budget: int) -> None:
        """Requests overtake one whose adapter is on its way and, for a time, one that waits for a slot.

        After that time only those that need no slot do, so the running ones drain and free one. Adapters are fetched
        strictly in turn. Nothing overtakes a request that waits for blocks.
        """
        self._settled = True
        residency, admitting, lookahead = self.residency, True, _LOOKAHEAD
        earlier: set[Version] = set()  # adapters that requests further ahead will use
        blocked = overdue = False
        for request in list(itertools.islice(self.waiting, _WINDOW * self._limits.sequences)):
            if admitting and (not budget or request.known < len(request.tokens)):
                admitting = self._settled = False
            admitting = admitting and len(self.running) < self._limits.sequences
            lookahead -= not admitting
            if not admitting and (blocked or lookahead < 0):
                return
            if adapter := request.adapter:
                if not blocked and not residency.has_slot(adapter):
                    try:
                        blocked = not residency.fetch(adapter, earlier)
                    except AdapterError as error:
                        self.end(request, error)
                        continue
                    overdue = blocked and admitting and self._overdue(request)
                earlier.add(adapter)
                if not residency.ready(adapter) or (overdue and not adapter.pinned):
                    continue
            # Some room stays for the running requests to grow, or this one would be preempted at once.
            if admitting := admitting and self.blocks.admit(request, spare=len(self.running) // 2):
                request.slot = residency.acquire(adapter) if adapter else 0
                self.waiting.remove(request)
                self.running.append(request)
                counts[request] = min(request.wanted, budget)
                budget -= counts[request]
                self._settled = False

    def _overdue(self, request: Request) -> bool:
        if request.blocked_since is None:
            request.blocked_since = self._steps
        return self._steps - request.blocked_since >= PATIENCE

    def _preempt(self, request: Request) -> None:
        self._vacate(request)
        request.computed = 0
        self.waiting.appendleft(request)
        self.preemptions += 1
        self._settled = False

    def _vacate(self, request: Request) -> None:
        self.running.remove(request)
        self.blocks.release(request)
        if request.adapter:
            self.residency.release(request.adapter)

    def _step(self, counts: dict[Request, int]) -> Step:
        flight = Flight(sorted(counts, key=attrgetter("slot")), [], [])
        requests = flight.requests
        tokens: list[int] = []
        sequences = Sequences(
            tokens,
            [counts[request] for request in requests],
            [request.computed for request in requests],
            [request.slot for request in requests],
            [request.blocks for request in requests],
        )
        rows: list[int] = []
        choices: dict[int, Choice] = {}
        scores: list[tuple[int, Choice]] = []
        for request, start, count in zip(requests, sequences.starts, sequences.counts, strict=True):
            stop = request.computed = start + count
            tokens += request.tokens[start:stop]
            if count > 1:
                self.blocks.publish(request)
            while request.scores_sent < request.to_score and request.scores_sent < stop:
                position, alternatives = request.scores_sent, int(request.params.prompt_logprobs or 0)
                choice = Choice(forced=request.tokens[position + 1], alternatives=alternatives)
                scores.append((len(tokens) - stop + position, choice))
                flight.scoring.append(request)
                request.scores_sent += 1
            if stop == len(request.tokens):
                if not request.plain:
                    choices[len(rows)] = request.choice()
                request.tokens.append(-1 - len(rows))
                rows.append(len(tokens) - 1)
                flight.generating.append(request)
        choices.update(enumerate((choice for _, choice in scores), len(rows)))
        self.flights.append(flight)
        self._steps += 1
        return Step(sequences, rows + [row for row, _ in scores], choices)
