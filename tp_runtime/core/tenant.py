"""Whose a request is."""

from __future__ import annotations

from typing import NamedTuple


class Tenant(NamedTuple):
    """Its name identifies it. Under contention, it gets work done in proportion to the weight of its newest request."""

    name: str
    weight: float = 1.0
