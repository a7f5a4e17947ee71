"""Prometheus metrics. No label holds an adapter's name or anything else that a client chooses."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from tp_runtime.frontend.llm_engine import LLMEngine
from tp_runtime.openai.server.shares import Shares

_PREFIX = "tp_runtime"
_SECONDS = (0.002, 0.004, 0.007, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
# By name: the meaning, and the field of `EngineCoreStats`.
_GAUGES = {
    "ranks_healthy": ("1 while the ranks are up.", "healthy"),
    "requests_waiting": ("Sequences that wait for room in the batch.", "num_waiting_requests"),
    "requests_running": ("Sequences in the batch.", "num_running_requests"),
    "kv_cache_usage_ratio": ("The share of KV blocks that requests hold.", "kv_cache_usage"),
}
_COUNTERS = {
    "rank_restarts": ("Times that the ranks were replaced.", "num_restarts"),
    "preemptions": ("Sequences that gave up their KV blocks.", "num_preemptions"),
    "prefix_cache_tokens": ("Prompt tokens found in the KV cache.", "num_prefix_cache_hit_tokens"),
    "adapter_hits": ("Sequences whose adapter was on the ranks.", "num_adapter_hits"),
    "adapter_loads": ("Adapters sent to the ranks.", "num_adapter_loads"),
    "adapter_evictions": ("Adapters that made room for another.", "num_adapter_evictions"),
    "adapter_waits": ("Sequences that could have run, but for room for their adapter.", "num_adapter_waits"),
    "spec_decode_num_draft_tokens": ("Draft tokens that were verified.", "num_draft_tokens"),
    "spec_decode_num_accepted_tokens": ("Draft tokens that were accepted.", "num_accepted_tokens"),
}


class Bill(NamedTuple):
    prompt_tokens: Counter
    generated_tokens: Counter


class Metrics:
    def __init__(self, engine: LLMEngine, queue: Shares) -> None:
        self.registry = CollectorRegistry()
        common: dict[str, Any] = {"namespace": _PREFIX, "registry": self.registry}
        self.first_token = Histogram(
            "time_to_first_token_seconds", "From a request's arrival to its first token.", buckets=_SECONDS, **common
        )
        self.between_tokens = Histogram(
            "time_between_tokens_seconds", "From one token of a sequence to the next.", buckets=_SECONDS, **common
        )
        self.prompt_tokens = Counter("prompt_tokens", "Tokens in the prompts of sequences that began.", **common)
        self.generated_tokens = Counter("generated_tokens", "Tokens generated.", **common)
        accepted = Gauge("requests_accepted", "Unfinished sequences, which --max-queue limits.", **common)
        accepted.set_function(lambda: queue.total)
        self.responses = Counter("http_responses", "Responses that began.", ["route", "status"], **common)
        self.registry.register(_Groups(engine))
        ProcessCollector(registry=self.registry)

        self.bills: dict[str, Bill] = {}  # by tenant
        self._queue = queue
        by_tenant: dict[str, Any] = common | {"labelnames": ["tenant"]}
        self._billed = Bill(
            Counter("tenant_prompt_tokens", "Tokens in a tenant's prompts, as `usage` counts them.", **by_tenant),
            Counter("tenant_generated_tokens", "Tokens generated for a tenant.", **by_tenant),
        )
        self._accepted = Gauge("tenant_requests_accepted", "A tenant's unfinished sequences.", **by_tenant)

    def set_tenants(self, names: set[str]) -> None:
        """Only these have series. Those that stay keep their counts."""
        for name in self.bills.keys() - names:
            del self.bills[name]
            for family in (*self._billed, self._accepted):
                family.remove(name)
        for name in names - self.bills.keys():
            self.bills[name] = Bill(*(family.labels(name) for family in self._billed))
            self._accepted.labels(name).set_function(functools.partial(self._queue.held_by, name))


class _Groups(Collector):
    """Reads each tensor-parallel group's own counts when it is scraped."""

    def __init__(self, engine: LLMEngine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        groups = [core.stats() for core in self._engine.core_client.cores]
        for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, (meaning, field) in table.items():
                family = kind(f"{_PREFIX}_{name}", meaning, labels=["group"])
                for group, stats in enumerate(groups):
                    family.add_metric([str(group)], getattr(stats, field))
                yield family
