"""Chooses a Serve replica for each request, as the engine chooses a data-parallel group."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Mapping
from typing import Any

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from tp_runtime.core.routing import LOAD_COST

_PATIENCE = 3.0  # seconds for which a request waits for the best replica to answer, before it takes any


class AdapterRouter(RequestRouter):
    """Serve's own multiplexing keeps an adapter on one replica until that is full, however idle the others are."""

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        loads = {one: self.replica_queue_len_cache.get(one.replica_id) or 0 for one in candidate_replicas}
        replicas = {one.replica_id.unique_id: one for one in loads if loads[one] < one.max_ongoing_requests}
        if pending_request:
            pending_request.routing_context.should_backoff = True  # or Serve would ask again with no pause
        if not (replicas and pending_request) or time.time() - pending_request.created_at > _PATIENCE:
            return [candidate_replicas]
        best = choose(
            pending_request.metadata.multiplexed_model_id,
            {name: loads[one] for name, one in replicas.items()},
            {name: one.routing_stats for name, one in replicas.items()},
        )
        return [[replicas[best]]]


def choose(model: str, loads: Mapping[str, int], stats: Mapping[str, Mapping[str, Any]]) -> str:
    """A replica's id. `stats` has what each last gave as `LLMServer.record_routing_stats`.

    Until some replica reports an adapter, a hash names its holder, so that every ingress picks the same.
    """

    def rendezvous(replica: str) -> bytes:
        return hashlib.sha256(f"{replica}/{model}".encode()).digest()

    ready = [replica for replica in loads if stats[replica].get("ready", True)] or list(loads)
    holders = {replica for replica in ready if model in stats[replica].get("models", ())}
    holders = holders or ({min(ready, key=rendezvous)} if model else set(ready))
    return min(ready, key=lambda one: (loads[one] + LOAD_COST * (one not in holders), rendezvous(one)))
