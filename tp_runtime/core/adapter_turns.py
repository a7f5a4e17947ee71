"""Which adapter gives up its slot when another tenant's finds none."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from tp_runtime.adapters.version import AdapterVersion
from tp_runtime.core.fair_queue import Account
from tp_runtime.core.request import Request

TURN = 64  # tokens by which an answer must be ahead of the one that waits for its slot, to be preempted for it


class Holder(NamedTuple):
    adapter: AdapterVersion
    users: list[Request]
    over_share: bool  # even without it, its tenants have as many slots for their weights as the claimant's would
    had_turn: bool


def choose_holder(
    claimant: Request, running: Iterable[Request], account_of: Mapping[Request, Account],
    spared: Container[AdapterVersion],
) -> Holder | None:  # fmt: skip
    """Of the adapters whose tenants have more slots for their weights than the claimant's, the cheapest to stop."""
    users: defaultdict[AdapterVersion, list[Request]] = defaultdict(list)
    for request in running:
        if request.adapter:
            users[request.adapter].append(request)
    owners = {adapter: {account_of[one] for one in users[adapter]} for adapter in users if not adapter.pinned}
    slots, own = Counter(account for accounts in owners.values() for account in accounts), account_of[claimant]
    above = {account for account in slots if slots[account] / account.weight > slots[own] / own.weight}
    far_above = {account for account in above if (slots[account] - 1) / account.weight >= (slots[own] + 1) / own.weight}
    choices = [adapter for adapter, accounts in owners.items() if accounts <= above and adapter not in spared]
    if not choices:
        return None
    chosen = min(choices, key=lambda adapter: (not owners[adapter] <= far_above, len(users[adapter])))
    waited = _num_output_tokens(claimant) / own.weight
    had_turn = any(_num_output_tokens(one) >= waited * account_of[one].weight + TURN for one in users[chosen])
    return Holder(chosen, users[chosen], owners[chosen] <= far_above, had_turn)


def _num_output_tokens(request: Request) -> int:
    return request.num_tokens - request.num_prompt_tokens
