"""The benchmarks' workloads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_MAX_LIVE_IN, _MAX_LIVE_OUT = 8000, 600


class BenchRequest(NamedTuple):
    prompt: list[int]
    max_tokens: int
    adapter: str | None
    due: float  # seconds from the start


@dataclass(frozen=True)
class Workload:
    """With a `rate`, arrivals are Poisson, lengths log-normal around those given, and adapters chosen by Zipf's law."""

    requests: int
    tokens_in: int
    tokens_out: int
    samples: int = 1  # of each prompt; with several, all prompts have one adapter
    temperature: float = 0.0
    rate: float | None = None  # requests a second

    def adapters_used(self, adapters: Sequence[str]) -> Sequence[str]:
        return adapters[: 1 if self.samples > 1 else self.requests]

    def draw(self, vocabulary: int, adapters: Sequence[str], run: int) -> list[BenchRequest]:
        """Prompts are always fresh. Lengths, arrivals and adapters depend on `run` alone."""
        random, count = np.random.default_rng(run), self.requests
        names: list[str | None] = [*self.adapters_used(adapters)] or [None]
        tokens_in, tokens_out = np.full(count, self.tokens_in), np.full(count, self.tokens_out)
        choices, dues = np.arange(count) % len(names), np.zeros(count)
        if self.rate:
            tokens_in = _log_normal(random, tokens_in, 0.9).clip(1, _MAX_LIVE_IN)
            tokens_out = _log_normal(random, tokens_out, 0.7).clip(2, _MAX_LIVE_OUT)
            weights = 1 / np.arange(1, len(names) + 1)
            choices = random.choice(len(names), count, p=weights / weights.sum())
            dues = np.cumsum(random.exponential(1 / self.rate, count))
        fresh = np.random.default_rng()
        return [
            BenchRequest(fresh.integers(vocabulary, size=length).tolist(), int(most), names[int(choice)], float(due))
            for length, most, choice, due in zip(tokens_in, tokens_out, choices, dues, strict=True)
        ]

    def warm_up(self, adapters: Sequence[str]) -> Workload:
        """A short run that brings the adapters to the ranks."""
        return Workload(len(self.adapters_used(adapters)) or 1, min(self.tokens_in, 128), 2)


WORKLOADS = {
    "single": Workload(1, 128, 256),
    "chat": Workload(64, 128, 256),
    "bulk": Workload(256, 1024, 128),
    "long": Workload(16, 8192, 128),
    "deep": Workload(1, 30720, 256),
    "rollout": Workload(32, 256, 512, samples=8, temperature=1.0),
    "live": Workload(180, 1000, 210, temperature=0.8, rate=12),
    "rush": Workload(300, 1000, 210, temperature=0.8, rate=20),
}


def _log_normal(random: np.random.Generator, means: NDArray, sigma: float) -> NDArray:
    return random.lognormal(np.log(means) - sigma**2 / 2, sigma).astype(int)


def percentiles(seconds: Any) -> dict[str, float] | None:
    if not len(seconds):
        return None
    median, p99 = np.percentile(seconds, [50, 99]).tolist()
    return {"median": round(1000 * median, 2), "p99": round(1000 * p99, 2)}
