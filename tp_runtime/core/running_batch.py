"""The requests that hold seats, KV blocks and adapter slots, and their moves to and from the queue."""

from __future__ import annotations

from collections.abc import Iterable

from tp_runtime.adapters.version import AdapterVersion
from tp_runtime.core.adapter_manager import AdapterManager
from tp_runtime.core.fair_queue import FairQueue
from tp_runtime.core.kv_cache_manager import KVCacheManager
from tp_runtime.core.request import Request, RequestStatus


class RunningBatch:
    """A request in `scheduled` must run, since others may already share the blocks that it will fill."""

    def __init__(self, num_seats: int, kv_cache_manager: KVCacheManager, adapter_manager: AdapterManager) -> None:
        self.num_seats, self.kv_cache_manager, self.adapter_manager = num_seats, kv_cache_manager, adapter_manager
        self.waiting = FairQueue(kv_cache_manager, num_seats)
        self.running: list[Request] = []
        self.decoding: dict[Request, None] = {}  # those of them whose prefill ended in an earlier step
        self.scheduled: dict[Request, int] = {}  # their tokens in the step that is being made
        self.may_admit = True  # something has changed since the queue was last searched in vain
        self.num_preemptions = 0
        self._postponed: dict[Request, None] = {}  # to be preempted, but they were in `scheduled`

    @property
    def is_full(self) -> bool:
        return len(self.running) >= self.num_seats

    @property
    def watermark(self) -> int:
        """Room that stays free for the running requests to grow, or a new one would be preempted at once."""
        return len(self.running) // 2

    def add(self, request: Request) -> None:
        request.status = RequestStatus.WAITING
        self.waiting.add(request)
        self.may_admit = True
        if request.adapter:
            self.adapter_manager.add_demand(request.adapter, request)

    def begin_step(self) -> bool:
        """Whether requests may be admitted. They may not take the blocks that were freed for running ones."""
        self.scheduled = {}
        if not self._postponed:
            return True
        for request in list(self._postponed):
            self.preempt(request)
        return False

    def admit(self, request: Request, spared: Iterable[AdapterVersion]) -> bool:
        """Give it a free seat, if it finds KV blocks. Idle adapters that are not `spared` give theirs."""
        while not self.kv_cache_manager.admit(request, self.watermark):
            if not self.adapter_manager.return_blocks([*spared, request.adapter]):
                return False
        request.adapter_slot = self.adapter_manager.acquire(request.adapter) if request.adapter else 0
        request.status, request.blocked_since = RequestStatus.RUNNING, None
        self.waiting.admit(request)
        self.running.append(request)
        self.may_admit = True
        return True

    def extend(self, request: Request, num_tokens: int) -> int:
        """Schedule up to so many tokens. Idle adapters, and then the requests last in line, make room for them."""
        while not (granted := self.kv_cache_manager.extend(request, num_tokens)):
            if self.adapter_manager.return_blocks():
                continue
            if (victim := self.waiting.last_in_line()) in self.scheduled:
                self._postponed[victim] = None
                return 0
            self.preempt(victim)
            if victim is request:
                return 0
        self.scheduled[request] = granted
        return granted

    def schedule_decodes(self, max_tokens: int) -> None:
        decoding, scheduled, extend = self.decoding, self.scheduled, self.kv_cache_manager.extend
        for request in list(decoding)[:max_tokens]:
            if request.num_computed_tokens < request.max_num_tokens - 1 and request in decoding:
                if extend(request, 1):
                    scheduled[request] = 1
                else:
                    self.extend(request, 1)

    def extend_for_draft(self, request: Request, num_tokens: int) -> bool:
        """Nobody gives up blocks for a draft."""
        return self.kv_cache_manager.extend_for_draft(request, num_tokens, len(self.running) - 1)

    def preempt(self, request: Request) -> None:
        self._release(request)
        request.num_preempted_tokens = max(request.num_preempted_tokens, request.num_computed_tokens)
        request.status, request.num_computed_tokens = RequestStatus.WAITING, 0
        self.waiting.requeue(request)
        self.num_preemptions += 1

    def retire(self, request: Request) -> None:
        if request.status is RequestStatus.RUNNING:
            self._release(request)
        self.waiting.remove(request)
        self.may_admit = True
        if request.adapter:
            self.adapter_manager.remove_demand(request.adapter, request)
        request.finish()

    def _release(self, request: Request) -> None:
        """Take back what a running request holds."""
        self.running.remove(request)
        self.decoding.pop(request, None)
        self._postponed.pop(request, None)
        self.kv_cache_manager.free(request)
        if request.adapter:
            self.adapter_manager.release(request.adapter)
        self.may_admit = True
