"""Continuous batching with chunked prefill, one step ahead of the ranks."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from tp_plugins.batch import BLOCK_SIZE, Sequences
from tp_plugins.errors import AdapterError
from tp_runtime.adapters.version import AdapterVersion
from tp_runtime.core.adapter_manager import AdapterManager, Budget
from tp_runtime.core.kv_cache_manager import KVCacheManager
from tp_runtime.core.request import Request
from tp_runtime.loader.executor_config import ExecutorConfig
from tp_runtime.options import Options
from tp_runtime.outputs import FinishReason
from tp_workers.protocol.adapter_messages import Staged
from tp_workers.protocol.messages import Command, ModelRunnerOutput, Reply, SamplingMetadata, SchedulerOutput

STEPS_IN_FLIGHT = 2  # a placeholder can name only the previous step's tokens
PATIENCE = 32  # steps for which the first request that waits for a slot lets others take up the resident adapters
_WINDOW = 4  # batches of the queue in which to look for those
_LOOKAHEAD = 64  # requests that cannot run yet, whose adapters are fetched meanwhile
_HOST_BYTES = 4 << 30


@dataclass(frozen=True)
class InFlightStep:
    """A step that has been sent: its requests, and whose each of its rows is."""

    requests: list[Request]
    generating: list[Request]
    scoring: list[Request]


class Scheduler:
    """First come, first served. When the cache is full, the newest request gives up its blocks and waits again."""

    def __init__(
        self, executor_config: ExecutorConfig, options: Options, blocks: int, send: Callable[[Command], None]
    ) -> None:
        self._limits, self.kv_cache_manager = (
            executor_config.limits,
            KVCacheManager(blocks, options.enable_prefix_caching),
        )
        host_bytes = _HOST_BYTES if options.adapter_host_bytes is None else options.adapter_host_bytes
        budget = Budget(options.max_loras, executor_config.ranks[0].adapter_bytes, host_bytes)
        self.adapter_manager = AdapterManager(budget, len(executor_config.ranks), send)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.in_flight: deque[InFlightStep] = deque()
        self.preemptions = 0
        self._steps = 0
        self._settled = False  # nothing has happened since the queue was last searched in vain

    def add_request(self, request: Request) -> None:
        self.waiting.append(request)
        self._settled = False
        if request.adapter:
            self.adapter_manager.want(request.adapter, request)

    def retire(self, version: AdapterVersion) -> None:
        self.adapter_manager.purge(version)
        self._settled = False

    def schedule(self) -> SchedulerOutput | None:
        if len(self.in_flight) >= STEPS_IN_FLIGHT:
            return None
        counts: dict[Request, int] = {}
        preemptions = self.preemptions
        budget = self._continue(counts)
        if preemptions == self.preemptions and not self._settled:
            self._admit(counts, budget)
            while not counts and not self._settled and not self.in_flight:  # requests failed, and no reply will come
                self._admit(counts, budget)
        return self._step(counts) if counts else None

    @property
    def expects_reply(self) -> bool:
        return bool(self.in_flight) or self.adapter_manager.loading

    def update_from_output(self, rank: int, reply: Reply) -> None:
        if isinstance(reply, ModelRunnerOutput):
            self._acknowledge(reply)
        elif isinstance(reply, Staged):
            self._settled = False
            if failure := self.adapter_manager.staged(reply):
                for request in failure[0]:
                    self.finish_request(request, failure[1])

    def _acknowledge(self, sampled: ModelRunnerOutput) -> None:
        flight = self.in_flight.popleft()
        for index, request in enumerate(flight.scoring, len(flight.generating)):
            if not request.ended:
                request.num_scored_tokens += 1
                request.listener.scored(sampled.logprobs[index], sampled.top_logprobs.get(index))
                if request.num_scored_tokens == request.to_score and request.limit == request.num_prompt_tokens:
                    self.finish_request(request)
        for index, request in enumerate(flight.generating):
            if not request.ended:
                token = request.token_ids[request.num_tokens] = sampled.tokens[index]
                request.num_tokens += 1
                last: FinishReason | None = None
                if token in request.stop_ids or request.num_tokens == request.limit:
                    last = "stop" if token in request.stop_ids else "length"
                if request.listener.generated(token, sampled.logprobs[index], sampled.top_logprobs.get(index), last):
                    self.finish_request(request)

    def finish_request(self, request: Request, error: Exception | None = None) -> None:
        if request.ended:
            return
        request.ended = True
        if request.block_table:
            self._vacate(request)
        else:
            self.waiting.remove(request)
        self._settled = False
        if request.adapter:
            self.adapter_manager.unwant(request.adapter, request)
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
            count = len(request.token_ids) - request.num_computed_tokens
            if count != 1 or len(request.token_ids) >= request.limit:
                count = min(request.num_new_tokens, budget)
            if count and budget:
                if request.num_computed_tokens + count > len(request.block_table) * BLOCK_SIZE and not self._grow(
                    request
                ):
                    break
                counts[request] = count
                budget -= count
        return budget

    def _grow(self, request: Request) -> bool:
        while not self.kv_cache_manager.grow(request):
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
        adapter_manager, admitting, lookahead = self.adapter_manager, True, _LOOKAHEAD
        earlier: set[AdapterVersion] = set()  # adapters that requests further ahead will use
        blocked = overdue = False
        for request in list(itertools.islice(self.waiting, _WINDOW * self._limits.sequences)):
            if admitting and (not budget or request.num_tokens < len(request.token_ids)):
                admitting = self._settled = False
            admitting = admitting and len(self.running) < self._limits.sequences
            lookahead -= not admitting
            if not admitting and (blocked or lookahead < 0):
                return
            if adapter := request.adapter:
                if not blocked and not adapter_manager.has_slot(adapter):
                    try:
                        blocked = not adapter_manager.fetch(adapter, earlier)
                    except AdapterError as error:
                        self.finish_request(request, error)
                        continue
                    overdue = blocked and admitting and self._overdue(request)
                earlier.add(adapter)
                if not adapter_manager.ready(adapter) or (overdue and not adapter.pinned):
                    continue
            # Some room stays for the running requests to grow, or this one would be preempted at once.
            if admitting := admitting and self.kv_cache_manager.allocate_slots(request, spare=len(self.running) // 2):
                request.adapter_slot = adapter_manager.acquire(adapter) if adapter else 0
                self.waiting.remove(request)
                self.running.append(request)
                counts[request] = min(request.num_new_tokens, budget)
                budget -= counts[request]
                self._settled = False

    def _overdue(self, request: Request) -> bool:
        if request.blocked_since is None:
            request.blocked_since = self._steps
        return self._steps - request.blocked_since >= PATIENCE

    def _preempt(self, request: Request) -> None:
        self._vacate(request)
        request.num_computed_tokens = 0
        self.waiting.appendleft(request)
        self.preemptions += 1
        self._settled = False

    def _vacate(self, request: Request) -> None:
        self.running.remove(request)
        self.kv_cache_manager.free(request)
        if request.adapter:
            self.adapter_manager.release(request.adapter)

    def _step(self, counts: dict[Request, int]) -> SchedulerOutput:
        flight = InFlightStep(sorted(counts, key=attrgetter("adapter_slot")), [], [])
        requests = flight.requests
        tokens: list[int] = []
        sequences = Sequences(
            tokens,
            [counts[request] for request in requests],
            [request.num_computed_tokens for request in requests],
            [request.adapter_slot for request in requests],
            [request.block_table for request in requests],
        )
        rows: list[int] = []
        choices: dict[int, SamplingMetadata] = {}
        scores: list[tuple[int, SamplingMetadata]] = []
        for request, start, count in zip(requests, sequences.num_computed_tokens, sequences.query_lens, strict=True):
            stop = request.num_computed_tokens = start + count
            tokens += request.token_ids[start:stop]
            if count > 1:
                self.kv_cache_manager.cache_blocks(request)
            while request.scores_sent < request.to_score and request.scores_sent < stop:
                position, top_logprobs = request.scores_sent, int(request.params.prompt_logprobs or 0)
                choice = SamplingMetadata(forced=request.token_ids[position + 1], top_logprobs=top_logprobs)
                scores.append((len(tokens) - stop + position, choice))
                flight.scoring.append(request)
                request.scores_sent += 1
            if stop == len(request.token_ids):
                if not request.plain:
                    choices[len(rows)] = request.choice()
                request.token_ids.append(-1 - len(rows))
                rows.append(len(tokens) - 1)
                flight.generating.append(request)
        choices.update(enumerate((choice for _, choice in scores), len(rows)))
        self.in_flight.append(flight)
        self._steps += 1
        return SchedulerOutput(sequences, rows + [row for row, _ in scores], choices)
