"""The order in which tenants' requests run, and whose give way: a Virtual Token Counter (Sheng et al., OSDI 2024)."""

from __future__ import annotations

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from operator import attrgetter

from tp_runtime.adapters.version import AdapterVersion
from tp_runtime.core.kv_cache_manager import KVCacheManager
from tp_runtime.core.request import Request

DECODE_WORK = 2  # of an output token; a prompt token's is 1
_SEAT_DEPOSIT = 256  # work
_GRACE = 4  # steps for which a newcomer lets seats come free by themselves, if they have just done so
_NEWCOMER = 64  # steps from when a tenant begins to wait, in which it preempts with no margin
_MARGIN = 1 / 8  # of the whole batch's deposits, by which any other tenant must be behind to preempt
_SWEEP_INTERVAL = 1024  # steps


class Account:
    """A tenant's unfinished requests, each with its deposit."""

    def __init__(self, key: Hashable, counter: float) -> None:
        self.key, self.weight = key, 1.0
        self.counter = counter  # work done, over the weight
        self.deposits = 0.0  # of the running requests
        self.running: dict[Request, float] = {}  # the oldest first
        self.prefilling: dict[Request, None] = {}  # some of the running
        self.waiting: OrderedDict[Request, float] = OrderedDict()
        self.waiting_since = 0  # a step
        self.tag = 0.0  # its `level` once its next request runs

    @property
    def level(self) -> float:
        return self.counter + self.deposits / self.weight

    def update_tag(self) -> None:
        deposit = 0.0 if self.prefilling else next(iter(self.waiting.values()), 0.0)
        self.tag = self.counter + (self.deposits + deposit) / self.weight


class FairQueue:
    """The tenant with the lowest level goes next, and its own requests go in order of arrival.

    A level is the work done, plus a deposit for each running request, over the weight. The deposit is for a seat, or
    for the request's KV blocks if those are a larger share. It makes a tenant that fills the batch give way at once,
    while the work decides in the long run. Work counts only while somebody waits, and being idle earns no credit.
    """

    def __init__(self, kv_cache_manager: KVCacheManager, num_seats: int) -> None:
        self._kv_cache_manager, self._num_seats = kv_cache_manager, num_seats
        self._accounts: dict[Hashable, Account] = {}
        self._other_keys: dict[Hashable, None] = {}  # those of them that are no adapter's name
        self._active: dict[Account, None] = {}  # with running requests
        self._backlog: dict[Account, None] = {}  # with requests that wait or prefill, in the order in which they began
        self._debts: dict[Hashable, float] = {}  # the counters of tenants that have no requests now
        self._floor, self._floor_step = 0.0, -1
        self._last_finish = -_GRACE
        self._num_waiting = self._num_prefilled_tokens = 0
        self.account_of: dict[Request, Account] = {}
        self.prefilling: dict[Request, None] = {}
        self.num_waiting_tokens = 0
        self.num_steps = 0

    def __len__(self) -> int:
        return self._num_waiting

    def __iter__(self) -> Iterator[Request]:
        return (request for account in self._backlog for request in account.waiting)

    @property
    def num_tenants(self) -> int:
        return len(self._accounts)

    @property
    def has_named_tenants(self) -> bool:
        return any(self._other_keys)  # the keys of the base model and of offline work are None and ()

    # A request's way through the queue.

    def add(self, request: Request) -> None:
        if not self._backlog:
            self._forgive()
        if not (account := self._accounts.get(key := _account_key(request))):
            account = self._accounts[key] = Account(key, self._debts.pop(key, 0.0))
            if not isinstance(key, str):
                self._other_keys[key] = None
        if not account.waiting:
            account.waiting_since = self.num_steps
        account.weight = request.tenant.weight if request.tenant else 1.0
        self.account_of[request], request.arrival = account, self._num_prefilled_tokens
        self._enqueue(account, request)
        self._update(account)

    def admit(self, request: Request) -> None:
        """It stays in the order until it is `prefilled`."""
        account = self.account_of[request]
        account.running[request] = deposit = self._dequeue(account, request)
        account.deposits += deposit
        self._active[account] = account.prefilling[request] = self.prefilling[request] = None

    def prefilled(self, request: Request) -> None:
        account = self.account_of[request]
        del account.prefilling[request], self.prefilling[request]
        self._update(account)

    def requeue(self, request: Request) -> None:
        """A preempted request goes first of its tenant's. That tenant is no newcomer, or it would strike back."""
        account = self.account_of[request]
        self._release(account, request)
        self._enqueue(account, request)
        account.waiting.move_to_end(request, last=False)
        account.waiting_since = -_NEWCOMER
        self._update(account)

    def remove(self, request: Request) -> None:
        account = self.account_of.pop(request)
        if request in account.running:
            self._release(account, request)
            self._last_finish = self.num_steps
        else:
            self._dequeue(account, request)
        self._update(account)

    # Work.

    def charge_prefill(self, request: Request, num_tokens: int) -> None:
        """Cached tokens are free, and so are those that are computed again after a preemption."""
        account, start = self.account_of[request], request.num_computed_tokens
        account.counter += max(start + num_tokens - max(start, request.num_preempted_tokens), 0) / account.weight
        account.update_tag()
        self._num_prefilled_tokens += num_tokens

    def end_step(self) -> None:
        """Charge for the step's decodes."""
        self.num_steps += 1
        if self._backlog:
            for account in self._active:
                work = DECODE_WORK * (len(account.running) - len(account.prefilling)) / account.weight
                account.counter += work
                account.tag += work
        if self._debts and not self.num_steps % _SWEEP_INTERVAL:
            floor = self._lowest_counter()
            self._debts = {key: counter for key, counter in self._debts.items() if counter > floor}

    def forfeit_credit(self, request: Request) -> None:
        """Its tenant waits only because it has its share of adapter slots, so the others owe it nothing for that."""
        own = self.account_of[request]
        others = [account.counter for account in self._backlog if account is not own]
        own.counter = max(own.counter, min(others, default=0.0))
        own.update_tag()

    def in_order(self, window: int) -> Iterator[Request]:
        """Each tenant's requests that prefill, and its first `window` that wait. The order follows charges."""
        return _merge(self._backlog, window, None)

    def by_deadline(self) -> list[Request]:
        """All that prefill or wait. A short prompt overtakes a long one, but only if that has not waited for long."""
        queue = (one for one, account in self.account_of.items() if one in account.waiting or one in self.prefilling)
        return sorted(queue, key=lambda request: request.arrival + request.num_new_tokens)

    def in_order_among(
        self, adapters: Iterable[AdapterVersion], window: int, wanted: Callable[[Request], bool]
    ) -> Iterator[Request]:
        """The same, of the waiting requests that are `wanted`. Those have one of `adapters`, or none."""
        keys = dict.fromkeys([*self._other_keys, *(adapter.name for adapter in adapters)])
        return _merge([one for one in map(self._accounts.get, keys) if one and one in self._backlog], window, wanted)

    # Preemption.

    def is_newcomer(self, request: Request) -> bool:
        return self.num_steps - self.account_of[request].waiting_since < _NEWCOMER

    def victim_for(self, claimant: Request, spared: Container[Request]) -> Request | None:
        """The newest request of a tenant whose level, without it, is no lower than the claimant's would be.

        Between tenants that both keep waiting, admission alone keeps the shares unless answers are long. There a margin
        saves the recomputation.
        """
        own = self.account_of[claimant]
        waited = self.num_steps - own.waiting_since
        if len(self._accounts) == 1 or max(waited, self.num_steps - self._last_finish) < _GRACE:
            return None
        level, newcomer = own.level + own.waiting[claimant] / own.weight, self.is_newcomer(claimant)
        margin = 0 if newcomer else _MARGIN * self._num_seats * _SEAT_DEPOSIT
        least = _SEAT_DEPOSIT + margin
        above = [one for one in self._lifted() if one.counter + (one.deposits - least) / one.weight >= level]
        for account in sorted(above, key=attrgetter("level"), reverse=True):
            if newest := next((request for request in reversed(account.running) if request not in spared), None):
                kept = account.running[newest] + (0 if newcomer else margin + newest.num_prompt_tokens)
                if account.counter + (account.deposits - kept) / account.weight >= level:
                    return newest
        return None

    def last_in_line(self) -> Request:
        """The running request that goes when the KV cache is full: the newest of the tenant with the highest level."""
        self.update_deposits()
        return next(reversed(max(self._lifted(), key=lambda account: account.level).running))

    def update_deposits(self) -> None:
        """For the blocks that running requests have grown to."""
        for account in self._active if len(self._accounts) > 1 else ():
            for request in account.running:
                account.running[request] = self._deposit(self._kv_cache_manager.num_blocks_held(request))
            account.deposits = sum(account.running.values())
            account.update_tag()

    def _deposit(self, num_blocks: int) -> float:
        return _SEAT_DEPOSIT * max(1.0, num_blocks * self._num_seats / self._kv_cache_manager.num_blocks)

    def _enqueue(self, account: Account, request: Request) -> None:
        if account not in self._backlog:
            account.counter = max(account.counter, self._lowest_counter())
            self._backlog[account] = None
        account.waiting[request] = self._deposit(self._kv_cache_manager.blocks_needed(request, 0))
        self._num_waiting += 1
        self.num_waiting_tokens += len(request.token_ids)

    def _dequeue(self, account: Account, request: Request) -> float:
        self._num_waiting -= 1
        self.num_waiting_tokens -= len(request.token_ids)
        return account.waiting.pop(request)

    def _release(self, account: Account, request: Request) -> None:
        account.deposits -= account.running.pop(request)
        account.prefilling.pop(request, None)
        self.prefilling.pop(request, None)
        if not account.running:
            account.deposits = 0.0  # with no rounding error left
            del self._active[account]

    def _update(self, account: Account) -> None:
        if account.waiting or account.prefilling:
            account.update_tag()
            return
        self._backlog.pop(account, None)
        if not account.running:
            del self._accounts[account.key]
            self._other_keys.pop(account.key, None)
            if self._backlog:
                self._debts[account.key] = account.counter

    def _lowest_counter(self) -> float:
        """Of the tenants that wait. Any other is lifted to it when it competes again."""
        if self._backlog and self._floor_step != self.num_steps:
            self._floor = max(self._floor, min([account.counter for account in self._backlog]))
            self._floor_step = self.num_steps
        return self._floor

    def _lifted(self) -> dict[Account, None]:
        floor = self._lowest_counter()
        for account in self._active:
            if account.counter < floor:
                account.counter = floor
        return self._active

    def _forgive(self) -> None:
        """Nobody is waiting, so nobody is owed anything."""
        self._floor = 0.0
        self._debts.clear()
        for account in self._active:
            account.counter = 0.0


def _account_key(request: Request) -> Hashable:
    """An adapter's name, None for the base model, or a tuple."""
    if request.tenant:
        return (request.tenant.name,)
    return () if request.offline else request.adapter and request.adapter.name


def _merge(accounts: Iterable[Account], window: int, wanted: Callable[[Request], bool] | None) -> Iterator[Request]:
    """A search seldom gets far, so only the tenants that it has reached are kept in a heap."""
    unreached = sorted(accounts, key=attrgetter("tag"))[::-1]
    reached: list[tuple[float, int, Account, Iterator[Request], float]] = []
    while unreached or reached:
        if unreached and not (reached and reached[0][0] < unreached[-1].tag):
            account, index, passed = unreached.pop(), -len(unreached), 0.0
            requests = iter([*account.prefilling, *filter(wanted, itertools.islice(account.waiting, window))])
        else:
            _, index, account, requests, passed = heapq.heappop(reached)
        if not (unreached or reached):
            yield from requests
        elif request := next(requests, None):
            yield request
            passed += account.waiting.get(request, 0.0)  # as if it ran, so that one queue cannot hide the others
            heapq.heappush(reached, (account.tag + passed / account.weight, index, account, requests, passed))
