"""Continuous batching with chunked prefill, one step ahead of the ranks."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from tp_plugins.errors import AdapterError
from tp_plugins.metadata import Limits
from tp_runtime.adapters.version import AdapterVersion
from tp_runtime.core.adapter_manager import AdapterManager, Shortage
from tp_runtime.core.kv_cache_manager import KVCacheManager
from tp_runtime.core.request import EngineCoreOutput, Request, RequestStatus
from tp_runtime.core.step import InFlightStep, SchedulerOutput, build_step
from tp_runtime.core.step_budget import StepBudget
from tp_runtime.outputs import FinishReason
from tp_workers.protocol.adapter_messages import Staged
from tp_workers.protocol.messages import ModelRunnerOutput

MAX_STEPS_IN_FLIGHT = 2  # a placeholder can name only the previous step's tokens
PATIENCE = 32  # steps for which the first request that waits for an adapter slot lets others use the resident adapters
_WINDOW = 4  # batches of the queue in which to look for those
_LOOKAHEAD = 64  # requests that cannot run yet, whose adapters are fetched meanwhile


@dataclass
class _Fetches:
    """One pass over the queue fetches adapters strictly in turn."""

    needed_earlier: set[AdapterVersion] = field(default_factory=set)  # so they may not be evicted
    blocked: Request | None = None  # the first whose adapter found no room
    shortage: Shortage | None = None


class Scheduler:
    """First come, first served. When the KV cache is full, the newest request is preempted, and recomputed later.

    `emit` is given each request's outputs, in order.
    """

    def __init__(
        self, limits: Limits, kv_cache_manager: KVCacheManager, adapter_manager: AdapterManager,
        emit: Callable[[EngineCoreOutput], None],
    ) -> None:  # fmt: skip
        self._limits, self._emit = limits, emit
        self.kv_cache_manager, self.adapter_manager = kv_cache_manager, adapter_manager
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.in_flight: deque[InFlightStep] = deque()
        self.step_budget = StepBudget()
        self.num_preemptions = 0
        self._num_steps = 0
        self._may_admit = True  # something has changed since the queue was last searched in vain

    @property
    def expects_reply(self) -> bool:
        return bool(self.in_flight) or self.adapter_manager.loading

    def unfinished_requests(self) -> list[Request]:
        return [*self.running, *self.waiting]

    def add_request(self, request: Request) -> None:
        request.status = RequestStatus.WAITING
        self.waiting.append(request)
        self._may_admit = True
        if request.adapter:
            self.adapter_manager.add_demand(request.adapter, request)

    def schedule(self) -> SchedulerOutput | None:
        """The next step, or None if nothing can run before the ranks reply."""
        if len(self.in_flight) >= MAX_STEPS_IN_FLIGHT:
            return None
        scheduled: dict[Request, int] = {}
        num_preemptions = self.num_preemptions
        token_budget = self._schedule_running(scheduled)
        if num_preemptions == self.num_preemptions and self._may_admit:
            self._schedule_waiting(scheduled, token_budget)
            while self._may_admit and not scheduled and not self.in_flight:  # requests failed, and no reply will come
                self._schedule_waiting(scheduled, token_budget)
        if not scheduled:
            return None
        scheduler_output, step = build_step(scheduled, self.step_budget.clock())
        self.in_flight.append(step)
        self._num_steps += 1
        return scheduler_output

    def update_from_output(self, output: ModelRunnerOutput) -> None:
        """Take the result of the oldest step in flight. The rows of requests that have since finished are dropped."""
        step = self.in_flight.popleft()
        self.step_budget.record(step.sent, step.num_tokens, step.num_sequences)
        for row, request in enumerate(step.scoring, len(step.sampling)):
            if not request.is_finished:
                request.num_reported_prompt_logprobs += 1
                only_scores = request.max_num_tokens == request.num_prompt_tokens
                done = only_scores and request.num_reported_prompt_logprobs == request.num_prompt_logprobs
                self._report(request, None, output, row, "length" if done else None)
        for row, request in enumerate(step.sampling):
            if not request.is_finished:
                token_id = request.token_ids[request.num_tokens] = output.sampled_token_ids[row]
                request.num_tokens += 1
                self._report(request, token_id, output, row, _finish_reason(request, token_id))

    def update_from_staged(self, reply: Staged) -> None:
        self._may_admit = True
        if failure := self.adapter_manager.staged(reply):
            requests, error = failure
            for request in requests:
                self.finish_request(request, error)

    def finish_request(self, request: Request, error: Exception) -> None:
        """End a waiting or running request before its time."""
        self._retire(request)
        self._emit(EngineCoreOutput(request, error=error))

    def retire_adapter(self, version: AdapterVersion) -> None:
        self.adapter_manager.purge(version)
        self._may_admit = True

    def _token_budget(self) -> int:
        """Large steps are the most efficient, but each stalls every stream for as long as it takes."""
        if not self.running or (not self.waiting and self.running[-1].is_decoding):  # there is no prefill to limit
            return self._limits.tokens
        if not any(request.streaming and request.is_decoding for request in self.running):
            return self._limits.tokens
        admissible = itertools.islice(self.waiting, self._limits.sequences - len(self.running))
        backlog = sum(request.num_new_tokens for request in (self.running[-1], *admissible))
        return min(self._limits.tokens, self.step_budget.max_tokens(len(self.running), backlog))

    def _schedule_running(self, scheduled: dict[Request, int]) -> int:
        """Give running requests their tokens, the oldest first, and return the budget that is left."""
        token_budget = self._token_budget()
        for request in self.running:  # preemption shortens the list from its end
            if num_tokens := min(request.num_new_tokens, token_budget):
                if not (num_tokens := self._extend(request, num_tokens)):
                    break
                scheduled[request] = num_tokens
                token_budget -= num_tokens
        return token_budget

    def _extend(self, request: Request, num_tokens: int) -> int:
        """Evict idle adapters, then preempt the newest requests, until there is room. 0 if this one had to go."""
        while not (granted := self.kv_cache_manager.extend(request, num_tokens)):
            if self.adapter_manager.return_blocks():
                continue
            newest = self.running[-1]
            self._preempt(newest)
            if newest is request:
                break
        return granted

    def _schedule_waiting(self, scheduled: dict[Request, int], token_budget: int) -> None:
        """Requests overtake one whose adapter is on its way and, for a time, one that waits for an adapter slot.

        After that time only those that need no slot do, so the running ones drain and free one. Nothing overtakes a
        request that waits for KV blocks.
        """
        self._may_admit = False
        queue = deque(itertools.islice(self.waiting, _WINDOW * self._limits.sequences))
        fetches, draining = _Fetches(), False
        while queue:
            if not token_budget or queue[0].has_placeholders:  # it was preempted, and its last token is in flight
                self._may_admit = True
                break
            if len(self.running) >= self._limits.sequences:
                break
            request = queue.popleft()
            if adapter := request.adapter:
                self._fetch_adapter(request, fetches)
                if fetches.blocked is request:
                    draining = self._is_overdue(request, fetches)
                    if fetches.shortage is Shortage.KV_BLOCKS:
                        return
                if not self.adapter_manager.ready(adapter) or (draining and not adapter.pinned):
                    continue
            if self.kv_cache_manager.awaits_twin(request):
                self._may_admit = True
                continue
            if not self._admit(request, fetches):
                return
            scheduled[request] = self.kv_cache_manager.extend(request, min(request.num_new_tokens, token_budget))
            token_budget -= scheduled[request]
        for request in itertools.islice(queue, _LOOKAHEAD):
            self._fetch_adapter(request, fetches)

    def _fetch_adapter(self, request: Request, fetches: _Fetches) -> None:
        if fetches.blocked or not (adapter := request.adapter):
            return
        if not self.adapter_manager.has_slot(adapter):
            watermark = self.kv_cache_manager.blocks_needed(request, self._watermark)
            try:
                fetches.shortage = self.adapter_manager.fetch(adapter, fetches.needed_earlier, self.running, watermark)
            except AdapterError as error:
                return self.finish_request(request, error)
        if fetches.shortage:
            fetches.blocked = request
        else:
            fetches.needed_earlier.add(adapter)

    def _is_overdue(self, request: Request, fetches: _Fetches) -> bool:
        if request.blocked_since is None:
            assert fetches.shortage is not None
            request.blocked_since = self._num_steps
            self.adapter_manager.note_wait(fetches.shortage)
        return self._num_steps - request.blocked_since >= PATIENCE

    @property
    def _watermark(self) -> int:
        """Blocks that stay free for the running requests to grow, or a new one would be preempted at once."""
        return len(self.running) // 2

    def _admit(self, request: Request, fetches: _Fetches) -> bool:
        while not self.kv_cache_manager.admit(request, self._watermark):
            if not self.adapter_manager.return_blocks([*fetches.needed_earlier, request.adapter]):
                return False
        request.adapter_slot = self.adapter_manager.acquire(request.adapter) if request.adapter else 0
        request.status = RequestStatus.RUNNING
        self.waiting.remove(request)
        self.running.append(request)
        self._may_admit = True
        return True

    def _preempt(self, request: Request) -> None:
        self._release(request)
        request.status, request.num_computed_tokens = RequestStatus.WAITING, 0
        self.waiting.appendleft(request)
        self.num_preemptions += 1

    def _report(
        self, request: Request, token_id: int | None, output: ModelRunnerOutput, row: int, reason: FinishReason | None
    ) -> None:
        if reason:
            self._retire(request)
        self._emit(EngineCoreOutput(request, token_id, output.logprobs[row], output.top_logprobs.get(row), reason))

    def _retire(self, request: Request) -> None:
        if request.status is RequestStatus.RUNNING:
            self._release(request)
        else:
            self.waiting.remove(request)
            self._may_admit = True
        if request.adapter:
            self.adapter_manager.remove_demand(request.adapter, request)
        request.finish()

    def _release(self, request: Request) -> None:
        """Take back what a running request holds."""
        self.running.remove(request)
        self.kv_cache_manager.free(request)
        if request.adapter:
            self.adapter_manager.release(request.adapter)
        self._may_admit = True


def _finish_reason(request: Request, token_id: int) -> FinishReason | None:
    """Stop strings need text, so the frontend finds them, and aborts the request."""
    if token_id in request.stop_token_ids:
        return "stop"
    return "length" if request.num_tokens == request.max_num_tokens else None
