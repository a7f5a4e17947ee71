"""Makes a placement group end with the Ray actor or task that asked for it.

Ray keeps a placement group until its creator's whole job ends, unless that creator is a detached actor.
"""

from __future__ import annotations

import os
import threading
import time

from ray.util.placement_group import PlacementGroup, placement_group

from tp_workers.processes import Process

_POLL_INTERVAL = 0.2  # seconds


class PlacementActor:
    """Runs detached on the owner's node, and exits when the owner's process does."""

    def __init__(self, owner: Process) -> None:
        threading.Thread(target=self._exit_with, args=(owner,), name="owner monitor", daemon=True).start()

    def create(self, bundles: list[dict[str, float]], one_node: bool) -> PlacementGroup:
        return create_placement_group(bundles, one_node)

    def _exit_with(self, owner: Process) -> None:
        while owner.is_running():
            time.sleep(_POLL_INTERVAL)
        os._exit(0)


def create_placement_group(bundles: list[dict[str, float]], one_node: bool) -> PlacementGroup:
    return placement_group(bundles, strategy="STRICT_PACK" if one_node else "PACK")
