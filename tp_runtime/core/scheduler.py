"""Continuous batching with chunked prefill, one step ahead of the ranks."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable

from tp_plugins.metadata import Limits
from tp_runtime.adapters.version import AdapterVersion
from tp_runtime.core.adapter_manager import AdapterManager
from tp_runtime.core.admission import Admission
from tp_runtime.core.kv_cache_manager import KVCacheManager
from tp_runtime.core.request import EngineCoreOutput, Request, RequestStatus
from tp_runtime.core.running_batch import RunningBatch
from tp_runtime.core.speculator import Speculator
from tp_runtime.core.step import Drafts, InFlightStep, SchedulerOutput, build_step
from tp_runtime.core.step_budget import NAMED_TENANT_SECONDS, SHARED_SECONDS, StepBudget
from tp_runtime.outputs import FinishReason
from tp_workers.protocol.adapter_messages import Staged
from tp_workers.protocol.sampling_messages import ModelRunnerOutput

MAX_STEPS_IN_FLIGHT = 2  # a placeholder can name only the previous step's tokens
_REVIEW_INTERVAL = 4  # steps after which the queue is searched again, since tenants' levels move
_SHARED_STEPS = 4096  # for which steps stay short after several tenants had requests, in case one comes back


class Scheduler:
    """Every request that decodes gets its token, and the rest of a step goes to prefill in the `FairQueue`'s order.

    While all requests are of one call, only the last answer's time counts. Prefill then goes first, since steps that
    mix the two are slower. A preempted request is recomputed later.

    `emit` is given each request's outputs, in order.
    """

    def __init__(
        self, limits: Limits, kv_cache_manager: KVCacheManager, adapter_manager: AdapterManager,
        emit: Callable[[EngineCoreOutput], None], num_seats: int, speculator: Speculator | None = None,
    ) -> None:  # fmt: skip
        self._limits, self._emit, self.speculator = limits, emit, speculator
        self.kv_cache_manager, self.adapter_manager = kv_cache_manager, adapter_manager
        self._batch = RunningBatch(num_seats, kv_cache_manager, adapter_manager)
        self._admission = Admission(self._batch, self.finish_request, limits.tokens)
        self.waiting, self.running = self._batch.waiting, self._batch.running
        self.in_flight: deque[InFlightStep] = deque()
        self.step_budget = StepBudget()
        self._shared_until = 0.0  # a step
        self._lone_call: object = None  # that of every request since the scheduler was last idle

    @property
    def expects_reply(self) -> bool:
        return bool(self.in_flight) or self.adapter_manager.loading

    @property
    def num_preemptions(self) -> int:
        return self._batch.num_preemptions

    def unfinished_requests(self) -> list[Request]:
        return [*self.running, *self.waiting]

    def add_request(self, request: Request) -> None:
        if request.tenant:  # where tenants have names, another may come at any time
            self._shared_until = math.inf
        elif not self.waiting.num_tenants:
            self._shared_until = 0
        alone = not self.waiting.num_tenants or request.call is self._lone_call
        self._lone_call = request.call if alone else None
        self._batch.add(request)

    def delay(self) -> float:
        """Seconds until it is time to `schedule`, if positive. The later a step is made, the less newcomers wait."""
        if len(self.in_flight) != 1 or not self._is_shared:
            return 0.0
        step = self.in_flight[0]
        return self.step_budget.delay(step.sent, step.num_tokens) if step.num_tokens > step.num_sequences else 0.0

    def schedule(self) -> SchedulerOutput | None:
        """The next step, or None if nothing can run before the ranks reply."""
        if len(self.in_flight) >= MAX_STEPS_IN_FLIGHT:
            return None
        batch = self._batch
        scheduled = self._fill_step()
        while not scheduled and not self.in_flight and batch.may_admit and self.waiting:  # no reply will come
            scheduled = self._fill_step()
        if not scheduled:
            return None
        self.waiting.end_step()
        if self.waiting.num_tenants > 1:
            self._shared_until = max(self._shared_until, self.waiting.num_steps + _SHARED_STEPS)
            batch.may_admit |= not self.waiting.num_steps % _REVIEW_INTERVAL
        previous = self.in_flight[-1] if self.in_flight else None
        speculator = self.speculator
        drafts = speculator.propose(scheduled, previous, batch.extend_for_draft) if speculator else Drafts({}, {})
        scheduler_output, step = build_step(scheduled, drafts, self._limits.groups, self.step_budget.clock())
        self.in_flight.append(step)
        return scheduler_output

    def update_from_output(self, output: ModelRunnerOutput) -> None:
        """Take the result of the oldest step in flight. The rows of requests that have since finished are dropped."""
        step = self.in_flight.popleft()
        self.step_budget.record(step.sent, step.num_tokens, step.num_sequences)
        for row, request in step.scoring.items():
            if not request.is_finished:
                request.num_reported_prompt_logprobs += 1
                only_scores = request.max_num_tokens == request.num_prompt_tokens
                done = only_scores and request.num_reported_prompt_logprobs == request.num_prompt_logprobs
                self._report(request, None, output, row, "length" if done else None)
        for request, row in step.sampling.items():
            if not request.is_finished:
                token_id = request.token_ids[request.num_tokens] = output.sampled_token_ids[row]
                request.num_tokens += 1
                self._report(request, token_id, output, row, _finish_reason(request, token_id))
        if self.speculator:
            accepted = {request: self._verify(request, step, output) for request in step.drafts.token_ids}
            self.speculator.settle(step, accepted, output.sampled_token_ids, next(iter(self.in_flight), None))

    def update_from_staged(self, reply: Staged) -> None:
        self._batch.may_admit = True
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
        if self.speculator:
            self.speculator.histories.forget(version)
        self._batch.may_admit = True

    @property
    def _is_shared(self) -> bool:
        return self.waiting.num_steps < self._shared_until

    def _fill_step(self) -> dict[Request, int]:
        """Prefill is chosen first, because it may preempt requests that decode."""
        batch = self._batch
        may_admit = batch.begin_step()
        prefilled: list[Request] = []
        if self.waiting.prefilling or (self.waiting and batch.may_admit):
            prefill_first = self._lone_call is not None and not self._is_shared
            prefilled = self._admission.schedule(self._token_budget(), may_admit, prefill_first)
        batch.schedule_decodes(self._limits.tokens - sum(batch.scheduled.values()))
        batch.decoding.update(dict.fromkeys(prefilled))
        scheduled, batch.scheduled = batch.scheduled, {}
        return scheduled

    def _token_budget(self) -> int:
        """Large steps are the most efficient, but each stalls every stream and newcomer for as long as it takes."""
        waiting, limits, shared = self.waiting, self._limits, self._is_shared
        if not shared and not any(request.streaming for request in self._batch.decoding):
            return limits.tokens
        admissible = min(1.0, (self._batch.num_seats - len(self.running)) / max(len(waiting), 1))
        backlog = (
            sum(request.num_new_tokens for request in waiting.prefilling) + admissible * waiting.num_waiting_tokens
        )
        seconds = NAMED_TENANT_SECONDS if self._shared_until == math.inf else SHARED_SECONDS if shared else None
        return min(limits.tokens, self.step_budget.max_tokens(len(self.running), backlog, seconds))

    def _verify(self, request: Request, step: InFlightStep, output: ModelRunnerOutput) -> int:
        """Take the token after each draft token that was sampled too. A preempted request has lost its drafts' KV."""
        sampled, row, num_accepted = output.sampled_token_ids, step.sampling[request], 0
        for drafted in step.drafts.token_ids[request]:
            if request.status is not RequestStatus.RUNNING or drafted != sampled[row]:
                break
            row, num_accepted = row + 1, num_accepted + 1
            request.token_ids.insert(request.num_tokens, sampled[row])
            request.num_tokens += 1
            request.num_computed_tokens += 1
            self._report(request, sampled[row], output, row, _finish_reason(request, sampled[row]), accepted=True)
        return num_accepted

    def _report(
        self, request: Request, token_id: int | None, output: ModelRunnerOutput, row: int, reason: FinishReason | None,
        accepted: bool = False,
    ) -> None:  # fmt: skip
        if reason:
            self._retire(request)
        logprob, top_logprobs = output.logprobs[row], output.top_logprobs.get(row)
        self._emit(EngineCoreOutput(request, token_id, logprob, top_logprobs, reason, None, accepted))

    def _retire(self, request: Request) -> None:
        if self.speculator:
            self.speculator.finish_request(request)
        self._batch.retire(request)


def _finish_reason(request: Request, token_id: int) -> FinishReason | None:
    """Stop strings need text, so the frontend finds them, and aborts the request."""
    if token_id in request.stop_token_ids:
        return "stop"
    return "length" if request.num_tokens == request.max_num_tokens else None
