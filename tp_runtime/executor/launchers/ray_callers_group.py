"""Room for the ranks in the placement group of the Ray actor or task that makes the `LLM`."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import ray
from ray.util.placement_group import PlacementGroup, get_current_placement_group

from tp_plugins.errors import ConfigError
from tp_runtime.logger import log

SHARE = 0.01  # what a rank claims of a device that it divides with others
_ANY_BUNDLE = -1
_STALE_SECONDS = 3.0  # for which Ray may still count what has just been freed as taken


@dataclass(frozen=True)
class Claim:
    """What one rank takes of a placement group."""

    bundle_index: int
    amount: float


@dataclass(frozen=True)
class CallersGroup:
    """The caller keeps the group: the ranks never remove it. `kind` is Ray's "GPU" or "CPU"."""

    placement: PlacementGroup
    kind: str
    claims: Sequence[Claim]  # one for each rank, over all data-parallel groups

    @classmethod
    def find(cls, kind: str, amount: float, ranks: int, indices: Sequence[int] | None) -> CallersGroup | None:
        """None if ranks that each need `amount` are to have a placement group of their own."""
        placement = get_current_placement_group()
        if indices is not None:
            if placement is None:
                raise ConfigError("placement_group_bundle_indices needs a Ray actor or task in a placement group")
            return cls(placement, kind, _named_claims(placement, kind, amount, ranks, indices))
        if placement is None:
            return None
        group = cls(placement, kind, [Claim(_ANY_BUNDLE, amount)] * ranks)
        reserved = [bundle.get(kind, 0) for bundle in placement.bundle_specs]
        deadline = time.monotonic() + (_STALE_SECONDS if _room(reserved, amount) >= ranks else 0)
        while _room(group.free(), amount) < ranks:
            if time.monotonic() >= deadline:
                log.warning("The ranks get a placement group of their own, since %s", group.shortage())
                return None
            time.sleep(0.1)
        return group

    def free(self) -> list[float]:
        """In each bundle. Ray lists a bundle's resources under names of their own."""
        available, key = ray.available_resources(), self.placement.id.hex()
        return [available.get(f"{self.kind}_group_{index}_{key}", 0) for index in range(self.placement.bundle_count)]

    def shortage(self) -> str:
        free = ", ".join(f"{amount:g}" for amount in self.free())
        return (
            f"the caller's placement group has no room for {len(self.claims)} ranks: its bundles have [{free}] "
            f"{self.kind}s free"
        )


def _room(amounts: Sequence[float], each: float) -> int:
    return sum(int(round(amount / each, 4)) for amount in amounts)


def _named_claims(
    placement: PlacementGroup, kind: str, amount: float, ranks: int, indices: Sequence[int]
) -> list[Claim]:
    """A bundle of one device says which the rank gets, so it leaves the rest of that bundle to a trainer."""
    option, bundles = f"placement_group_bundle_indices={list(indices)}", placement.bundle_specs
    if len(indices) != ranks:
        raise ConfigError(f"{option} must name a bundle for each of the {ranks} ranks")
    claims = {}
    for index, count in Counter(indices).items():
        if index >= len(bundles):
            raise ConfigError(f"{option} is out of range: the placement group has {len(bundles)} bundles")
        reserved = bundles[index].get(kind, 0)
        claims[index] = Claim(index, SHARE if count == 1 and reserved <= 1 else amount)
        if _room([reserved], claims[index].amount) < count:
            raise ConfigError(f"{option} puts {count} ranks in bundle {index}, which has {reserved:g} {kind}s")
    return [claims[index] for index in indices]
