"""Runs workloads through `LLM`'s public methods."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tp_runtime.benchmarking.workloads import BenchRequest, Workload, percentiles
from tp_runtime.frontend.llm import LLM
from tp_runtime.sampling_params import SamplingParams


def measure(llm: LLM, workload: Workload, adapters: Sequence[str], repeats: int, **sampling: Any) -> float:
    """Output tokens a second, prefill included: the median of `repeats` runs on fresh prompts, after a warm-up."""
    rates = []
    for run, sizes in enumerate([workload.warm_up(adapters), *[workload] * repeats]):
        requests = sizes.draw(llm._engine.checkpoint.config.vocab_size, adapters, run)
        params = [_params(sizes, request, **sampling) for request in requests]
        start = time.perf_counter()
        answers = llm.generate([one.prompt for one in requests], params, [one.adapter for one in requests])
        tokens = sum(len(sample.token_ids) for answer in answers for sample in answer.outputs)
        rates.append(tokens / (time.perf_counter() - start))
    return statistics.median(rates[1:])


def measure_streams(llm: LLM, workload: Workload, adapters: Sequence[str], repeats: int) -> dict[str, Any]:
    """Each request is a stream on a thread of its own. Latencies count from when it was due, over all the runs."""

    def stream(request: BenchRequest, start: float) -> list[float]:
        time.sleep(max(start + request.due - time.perf_counter(), 0))
        parts = llm.stream(request.prompt, _params(workload, request), request.adapter)
        return [time.perf_counter() - start for _ in parts]

    measure(llm, workload.warm_up(adapters), adapters, 1)
    rates, first_tokens, gaps = [], [], list[Any]()
    for run in range(1, 1 + repeats):
        requests = workload.draw(llm._engine.checkpoint.config.vocab_size, adapters, run)
        with ThreadPoolExecutor(len(requests)) as pool:
            times = list(pool.map(stream, requests, [time.perf_counter()] * len(requests)))
        rates.append(sum(map(len, times)) / max(seen[-1] for seen in times))
        first_tokens += [seen[0] - request.due for request, seen in zip(requests, times, strict=True)]
        gaps += map(np.diff, times)
    return {
        "tokens_per_second": round(statistics.median(rates), 1),
        "first_token_ms": percentiles(first_tokens),
        "between_tokens_ms": percentiles(np.concatenate(gaps)),
    }


def _params(workload: Workload, request: BenchRequest, **sampling: Any) -> SamplingParams:
    settings: dict[str, Any] = {"n": workload.samples, "temperature": workload.temperature} | sampling
    return SamplingParams(max_tokens=request.max_tokens, ignore_eos=True, **settings)
