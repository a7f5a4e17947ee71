"""A quiet tenant's first tokens beside another's 2,000 `bulk` requests. It prints JSON lines.

    python benchmarks/fairness.py benchmarks/shapes/8b

With no tenants file each adapter is a tenant, so the two use one DoRA adapter each. The quiet one streams `chat`
prompts that arrive at random. `--seconds` ends a run early. Throughput counts the prompt and output tokens of both,
in whole requests that finished, and is compared with the loud tenant's alone.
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


async def first_token(llm):
    """Seconds until it comes. The rest of the answer is read too."""
    (prompt,), began = prompts(llm, CHAT, 1), time.perf_counter()
    times = [time.perf_counter() async for _ in llm.stream(prompt, params(CHAT), "quiet")]
    return times[0] - began


async def run(llm, requests, rate, seconds):
    (core,) = llm._engine.core_client.cores
    preemptions = core.stats().num_preemptions
    bulk = asyncio.create_task(llm.generate(prompts(llm, BULK, requests), params(BULK), "loud"))
    while not core.stats().num_running_requests and not bulk.done():
        await asyncio.sleep(0.001)
    began, streams = time.perf_counter(), []
    while not bulk.done() and time.perf_counter() - began < seconds:
        if rate:
            streams.append(asyncio.create_task(first_token(llm)))
        await asyncio.wait([bulk], timeout=random.exponential(1 / rate) if rate else 0.1)
    took, tokens = time.perf_counter() - began, requests * (BULK.tokens_in + BULK.tokens_out)
    bulk.result() if bulk.done() else bulk.cancel()
    waits = await asyncio.gather(*streams)
    tokens += len(waits) * (CHAT.tokens_in + CHAT.tokens_out)
    return {
        "quiet_requests": len(waits),
        "first_token_ms": percentiles(waits),
        "seconds": round(took, 1),
        "tokens_per_second": None if bulk.cancelled() else round(tokens / took),
        "preemptions": core.stats().num_preemptions - preemptions,
    }


def main(model: str, requests: int = 2000, rate: float = 5.0, seconds: float = float("inf"), options: str = "{}"):
    async def measure():
        async with AsyncLLM(
            model, load_format="dummy", max_model_len=2048, progress=False, **json.loads(options)
        ) as llm:
            await load_adapters(llm)
            for quiet_rate in (0, rate):
                print(json.dumps(await run(llm, requests, quiet_rate, seconds)), flush=True)

    asyncio.run(measure())


if __name__ == "__main__":
    typer.run(main)
