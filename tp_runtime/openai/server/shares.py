"""Divides something that the server has a limited amount of among the tenants, by weight."""

from __future__ import annotations

import math
from typing import Self

from tp_runtime.core.tenant import Tenant
from tp_runtime.openai.protocol.errors import ApiError


class Shares:
    """Anyone may take what is free. When nothing is, a tenant still gets its share, or its first request.

    The total then passes `capacity`, until those who are over their shares have given enough back: nothing that was
    accepted is taken away. Shares count only the tenants that hold something. It belongs to the event loop.
    """

    def __init__(self, capacity: int, refusal: str, ceiling: float = math.inf) -> None:
        self.capacity, self._refusal, self._ceiling = capacity, refusal, ceiling
        self.total = 0
        self._held: dict[str, int] = {}
        self._weights: dict[str, float] = {}

    def held_by(self, name: str) -> int:
        return self._held.get(name, 0)

    def check(self, tenant: Tenant, amount: int) -> None:
        if self.total + amount <= self.capacity:
            return
        held = self.held_by(tenant.name)
        others = sum(weight for name, weight in self._weights.items() if name != tenant.name)
        share = self.capacity * tenant.weight / (tenant.weight + others)
        if (held and held + amount > share) or self.total + amount > self._ceiling:
            raise ApiError(f"{self._refusal}; try again shortly", 429, "queue_full")

    def add(self, tenant: Tenant, amount: int) -> None:
        self.total += amount
        self._held[tenant.name] = self.held_by(tenant.name) + amount
        self._weights[tenant.name] = tenant.weight
        if not self._held[tenant.name]:
            del self._held[tenant.name], self._weights[tenant.name]


class Claim:
    """What one request holds of a `Shares`."""

    def __init__(self, shares: Shares, tenant: Tenant) -> None:
        self._shares, self._tenant = shares, tenant
        self.amount = 0

    def take(self, amount: int) -> Self:
        """Or raise a 429."""
        self._shares.check(self._tenant, amount)
        self.add(amount)
        return self

    def add(self, amount: int) -> None:
        """For what is too late to refuse or, if negative, is given back."""
        self.amount += amount
        self._shares.add(self._tenant, amount)

    def release(self) -> None:
        self.add(-self.amount)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.release()
