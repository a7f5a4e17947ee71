"""Chooses a data-parallel group for each request."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping

LOAD_COST = 8  # how many requests longer a group's queue may be before it is better to load the adapter elsewhere


class Router:
    """A group evicts the adapter used least recently, so the last `adapter_slots` that it was sent are resident."""

    def __init__(self, groups: int, adapter_slots: int) -> None:
        self._slots = adapter_slots
        self._resident: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(groups)]

    def choose(self, adapter: int | None, loads: Mapping[int, int]) -> int:
        """One of the groups in `loads`, which counts the unfinished requests of each."""

        def cost(group: int) -> tuple[int, int]:
            resident = self._resident[group]
            if adapter is None or adapter in resident:
                return loads[group], 0
            return loads[group] + LOAD_COST, len(resident)

        chosen = min(loads, key=cost)
        if adapter is not None:
            resident = self._resident[chosen]
            resident[adapter] = None
            resident.move_to_end(adapter)
            if len(resident) > self._slots:
                resident.popitem(last=False)
        return chosen
