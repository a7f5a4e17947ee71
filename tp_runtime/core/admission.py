"""Chooses the requests that prefill in a step, and finds them seats, KV blocks and adapter slots."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Iterable, Iterator

from tp_plugins.errors import AdapterError
from tp_runtime.adapters.version import AdapterVersion
from tp_runtime.core.adapter_manager import Shortage
from tp_runtime.core.adapter_turns import choose_holder
from tp_runtime.core.request import Request, RequestStatus
from tp_runtime.core.running_batch import RunningBatch

PATIENCE = 32  # steps for which the first request that waits for an adapter slot lets others use the resident adapters
_LONG_WAIT = 4 * PATIENCE  # a shorter one is the usual cost of changing adapters, and is made up for afterwards
_WINDOW = 4  # batches of each tenant's queue in which to look for those
_BURST_STEPS = 3  # full ones, of prompt tokens that may go without regard to shares
_LOOKAHEAD = 64  # requests that cannot run yet, whose adapters are fetched meanwhile


class _Lack(enum.Enum):
    """What ends a search of the queue."""

    STEP = enum.auto()  # a seat, or tokens
    KV_BLOCKS = enum.auto()
    ADAPTER_SLOT = enum.auto()


class Admission:
    """Requests overtake one whose adapter is on its way or waits for a slot, but not one that waits for KV blocks.

    Adapters are fetched strictly in turn. A request that lacks something preempts tenants that are over their share.
    """

    def __init__(self, batch: RunningBatch, fail: Callable[[Request, Exception], None], max_step_tokens: int) -> None:
        self._batch, self._fail, self._burst_tokens = batch, fail, _BURST_STEPS * max_step_tokens
        self._waiting, self._adapters = batch.waiting, batch.adapter_manager
        self._window = _WINDOW * batch.num_seats
        self._claimants: list[Request] = []  # they preempted for a slot, and go first so that it is not taken back
        # Of one step:
        self._token_budget = self._num_tokens = 0
        self._prefill_first = False
        self._needed_earlier: set[AdapterVersion] = set()  # so they may not be evicted
        self._prefilled: list[Request] = []

    def schedule(self, token_budget: int, may_admit: bool, prefill_first: bool) -> list[Request]:
        """Gives the requests whose prefill ends in this step. Unless `prefill_first`, each decode is left a token."""
        self._token_budget, self._prefill_first, self._num_tokens, self._prefilled = token_budget, prefill_first, 0, []
        waiting = self._waiting
        burst = waiting.by_deadline() if self._is_burst() else None
        if may_admit and self._batch.may_admit and waiting:
            self._batch.may_admit = False
            self._search(burst or waiting.in_order(self._window))
            self._needed_earlier.clear()
        for request in burst or sorted(waiting.prefilling, key=lambda one: waiting.account_of[one].level):
            self._prefill(request)
        return self._prefilled

    def _is_burst(self) -> bool:
        """Whether adapters compete for nothing but a few steps. Shares would then only delay the most popular one."""
        batch, waiting = self._batch, self._waiting
        if waiting.num_tenants < 2 or waiting.has_named_tenants or len(waiting) + len(batch.running) > batch.num_seats:
            return False
        kv_cache = batch.kv_cache_manager
        return (
            waiting.num_waiting_tokens + sum(one.num_new_tokens for one in waiting.prefilling) <= self._burst_tokens
            and all(map(self._adapters.has_slot, self._adapters.demand))
            and sum(kv_cache.blocks_needed(one, batch.watermark) for one in waiting) <= kv_cache.num_free_blocks
        )

    @property
    def _tokens_left(self) -> int:
        return self._token_budget - self._num_tokens - (0 if self._prefill_first else len(self._batch.decoding))

    def _search(self, queue: Iterable[Request]) -> None:
        claimants = [request for request in self._claimants if request.status is RequestStatus.WAITING]
        self._claimants = [one for one in claimants if one.adapter and not self._adapters.ready(one.adapter)]
        order = itertools.chain(claimants, queue)
        for request in order:
            if (lack := self._start(request)) is _Lack.STEP:
                self._look_ahead(itertools.chain([request], order))
            elif lack is _Lack.ADAPTER_SLOT:
                self._overtake(request)
            if lack:
                return

    def _start(self, request: Request) -> _Lack | None:
        """Schedule the request, or pass over it if it only has to wait a moment."""
        batch, adapter = self._batch, request.adapter
        if request.status is not RequestStatus.WAITING:
            self._prefill(request)
            return None
        if adapter in self._needed_earlier and not self._adapters.ready(adapter):
            return None
        if (self._num_tokens and self._tokens_left <= 0) or request.has_placeholders:  # its last token is in flight
            batch.may_admit = True
            return _Lack.STEP
        if batch.is_full and not self._waiting.victim_for(request, batch.scheduled):
            return _Lack.STEP
        if adapter and ((lack := self._claim_slot(request)) or not self._adapters.ready(adapter)):
            return lack
        if batch.kv_cache_manager.awaits_twin(request):
            batch.may_admit = True
            return None
        if batch.is_full and not self._preempt_for(request):
            return _Lack.STEP
        if not batch.admit(request, self._needed_earlier):
            self._waiting.update_deposits()
            while (preempted := self._preempt_for(request)) and not batch.admit(request, self._needed_earlier):
                pass
            if not preempted:
                return _Lack.KV_BLOCKS
        self._prefill(request)
        return None

    def _prefill(self, request: Request) -> None:
        batch, wanted = self._batch, request.num_new_tokens
        if request not in self._waiting.prefilling or request in batch.scheduled or self._tokens_left <= 0:
            return
        if granted := batch.extend(request, min(wanted, self._tokens_left)):
            self._num_tokens += granted
            self._waiting.charge_prefill(request, granted)
            if granted == wanted:
                self._waiting.prefilled(request)
                self._prefilled.append(request)

    def _preempt_for(self, request: Request) -> bool:
        if victim := self._waiting.victim_for(request, self._batch.scheduled):
            self._batch.preempt(victim)
        return victim is not None

    # Adapter slots.

    def _fetch(self, request: Request) -> Shortage | None:
        batch, adapter = self._batch, request.adapter
        if adapter and not self._adapters.has_slot(adapter):
            adapter.file.intact()  # which restores it, if it was removed while the request waited
            blocks = batch.kv_cache_manager.blocks_needed(request, batch.watermark)
            try:
                if shortage := self._adapters.fetch(adapter, self._needed_earlier, batch.running, blocks):
                    return shortage
            except AdapterError as error:
                self._fail(request, error)
                return None
        if adapter:
            self._needed_earlier.add(adapter)
        return None

    def _look_ahead(self, requests: Iterator[Request]) -> None:
        if not all(map(self._adapters.has_slot, self._adapters.demand)):
            any(map(self._fetch, itertools.islice(requests, _LOOKAHEAD)))

    def _claim_slot(self, request: Request) -> _Lack | None:
        while shortage := self._fetch(request):
            if request.blocked_since is None:
                request.blocked_since = self._waiting.num_steps
                self._adapters.note_wait(shortage)
            if shortage is Shortage.KV_BLOCKS:
                self._waiting.update_deposits()
                if not self._preempt_for(request):
                    return _Lack.KV_BLOCKS
            elif not self._preempt_adapter_for(request):
                return _Lack.ADAPTER_SLOT
        return None

    def _preempt_adapter_for(self, request: Request) -> bool:
        overdue = self._is_overdue(request)
        if self._waiting.num_tenants == 1 or not (overdue or self._waiting.is_newcomer(request)):
            return False
        holder = choose_holder(request, self._batch.running, self._waiting.account_of, self._needed_earlier)
        if not holder or not (holder.over_share or (holder.had_turn and overdue)):
            return False
        if any(user in self._batch.scheduled for user in holder.users):
            return False
        for user in reversed(holder.users):
            self._batch.preempt(user)
        if request not in self._claimants:
            self._claimants.append(request)
        return True

    def _is_overdue(self, request: Request, steps: int = PATIENCE) -> bool:
        return request.blocked_since is not None and self._waiting.num_steps - request.blocked_since >= steps

    def _waits_for_its_own(self, request: Request) -> bool:
        """For long answers of its own tenant, which hold that tenant's share of the slots."""
        running = self._waiting.account_of[request].running
        return self._is_overdue(request, _LONG_WAIT) and any(one.adapter for one in running)

    def _overtake(self, blocked: Request) -> None:
        """Start the requests that need no new slot. Once `blocked` is overdue, some adapters are left to drain.

        Those are all that its own tenant asks for, the one that it may preempt, and those that have drained already.
        """
        account_of, running = self._waiting.account_of, self._batch.running
        usable = usable_by_own = set(resident := list(filter(self._adapters.ready, self._adapters.demand)))
        if self._is_overdue(blocked):
            usable_by_own = {adapter for adapter in usable if adapter.pinned}
            holder = choose_holder(blocked, running, account_of, self._needed_earlier)
            if not holder and self._waits_for_its_own(blocked):
                self._waiting.forfeit_credit(blocked)
            usable = usable_by_own | usable & {one.adapter for one in running} - {holder and holder.adapter}
        own = account_of[blocked]

        def may_overtake(request: Request) -> bool:
            adapter = request.adapter
            return not adapter or (adapter in usable and (account_of[request] is not own or adapter in usable_by_own))

        for request in self._waiting.in_order_among(resident, self._window, may_overtake):
            if request.adapter and not self._adapters.has_slot(request.adapter):  # it has just given its blocks away
                continue
            if self._start(request):
                return
