"""A quiet tenant's first tokens beside another's 2,000 `bulk` requests. It prints JSON lines.

    python benchmarks/fairness.py benchmarks/shapes/8b

Each has a DoRA adapter. The quiet one streams 16 tokens after a `chat` prompt, at random times. Throughput counts the
prompt and output tokens of both, and the first line has that of the loud requests alone, as an offline call. If
`--seconds` ends a run early, it is taken from the first loud request that finished to the last.
"""

import asyncio
import json
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import typer

from tp_runtime import AsyncLLM, SamplingParams
from tp_runtime.benchmarking.adapters import write_random_adapter
from tp_runtime.benchmarking.workloads import WORKLOADS, percentiles
from tp_runtime.core.tenant import Tenant

BULK, CHAT = WORKLOADS["bulk"], replace(WORKLOADS["chat"], tokens_out=16)
random = np.random.default_rng()


def params(workload):
    return SamplingParams(max_tokens=workload.tokens_out, temperature=0, ignore_eos=True)


def prompts(llm, workload, count):
    return random.integers(llm._engine.checkpoint.config.vocab_size, size=(count, workload.tokens_in)).tolist()


async def load_adapters(llm):
    for seed, name in enumerate(("loud", "quiet")):
        with tempfile.TemporaryDirectory() as folder:
            write_random_adapter(Path(folder), llm._engine.executor_config.ranks[0].shard.targets, seed, 16, True)
            await llm.load_adapter(name, folder)
        await llm.generate(prompts(llm, BULK, 2), params(CHAT), name)


def submit(llm, workload, count, name, named, deliver, streaming=False):
    """As the server does for a tenant's key."""
    engine = llm._engine
    version = engine.resolve_adapter(name)
    requests = [engine.make_request(prompt, params(workload), version) for prompt in prompts(llm, workload, count)]
    for request in requests:
        request.tenant, request.streaming = Tenant(name) if named else None, streaming
    engine.add_requests(requests, lambda index, output: deliver(time.perf_counter()), streaming)
    return requests


async def run(llm, count, rate, seconds=float("inf")):
    (core,) = llm._engine.core_client.cores
    preemptions, ends, streams = core.stats().num_preemptions, [], []
    loud = submit(llm, BULK, count, "loud", bool(rate), ends.append)
    began = time.perf_counter()
    while len(ends) < count and time.perf_counter() - began < seconds:
        if rate:
            streams.append(times := [time.perf_counter()])
            submit(llm, CHAT, 1, "quiet", True, times.append, streaming=True)
        await asyncio.sleep(random.exponential(1 / rate) if rate else 0.01)
    finished = ends[:]
    while any(len(times) <= CHAT.tokens_out for times in streams):
        await asyncio.sleep(0.01)
    llm._engine.abort_requests(loud)
    start = began if len(finished) == count else finished[0]
    tokens = sum(end > start for end in finished) * (BULK.tokens_in + BULK.tokens_out)
    tokens += sum(start < times[-1] <= finished[-1] for times in streams) * (CHAT.tokens_in + CHAT.tokens_out)
    return {
        "loud_finished": len(finished),
        "seconds_counted": round(finished[-1] - start, 1),
        "tokens_per_second": round(tokens / (finished[-1] - start)),
        "quiet_requests": len(streams),
        "first_token_ms": percentiles([times[1] - times[0] for times in streams]),
        "preemptions": core.stats().num_preemptions - preemptions,
    }


def main(model: str, requests: int = 2000, rate: float = 5.0, seconds: float = float("inf"), options: str = "{}"):
    async def measure():
        async with AsyncLLM(
            model, load_format="dummy", max_model_len=2048, progress=False, **json.loads(options)
        ) as llm:
            await load_adapters(llm)
            print(json.dumps(await run(llm, min(requests, 512), 0)), flush=True)
            print(json.dumps(await run(llm, requests, rate, seconds)), flush=True)

    asyncio.run(measure())


if __name__ == "__main__":
    typer.run(main)
