"""What an engine core tells of itself."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class EngineCoreStats:
    """The counts after `num_restarts` begin again with each new set of ranks."""

    healthy: bool
    num_waiting_requests: int
    num_running_requests: int
    kv_cache_usage: float  # the share of blocks that requests hold
    num_restarts: int
    num_preemptions: int
    num_prefix_cache_hit_tokens: int
    num_adapter_hits: int
    num_adapter_loads: int
    num_adapter_evictions: int
    num_adapter_waits: int  # requests that could have run, but for room for their adapters
    num_draft_tokens: int
    num_accepted_tokens: int
