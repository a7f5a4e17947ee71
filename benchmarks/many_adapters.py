"""What it costs to serve more adapters than `max_loras`, from `adapter_dir`. It prints JSON lines.

    python benchmarks/many_adapters.py benchmarks/shapes/8b

First use: one token after a 128-token prompt, on a rank-16 adapter that the runtime has never seen and whose file is in
the page cache, against the same on a resident one.
Zipf: requests from a fixed number of clients, on rank-8 adapters drawn with exponent 1, with `max_loras` slots that
earlier draws have filled; against the same draws with every adapter resident.
"""

import json
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import typer

from tp_runtime import LLM, SamplingParams
from tp_runtime.benchmarking.adapters import PROJECTIONS, write_random_adapter
from tp_runtime.benchmarking.workloads import WORKLOADS
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.loader.executor_config import describe_shards
from tp_runtime.options import Options

CHAT = WORKLOADS["chat"]
ONE_TOKEN = SamplingParams(max_tokens=1, temperature=0)
FIRST_USES = 5
DISTINCT_FILES = 8  # the others are hard links to these, which the runtime cannot tell
random = np.random.default_rng(0)


def write_adapters(folder, targets, names):
    for kind in ("lora", "dora"):
        for index in range(2 + FIRST_USES):
            write_random_adapter(folder / f"{kind}-{index}", targets, index, 16, kind == "dora")
    for index, name in enumerate(names):
        if index < DISTINCT_FILES:
            write_random_adapter(folder / name, targets, index, 8, False, PROJECTIONS[:4])
        else:
            (folder / name).mkdir()
            for file in (folder / names[index % DISTINCT_FILES]).iterdir():
                os.link(file, folder / name / file.name)


def prompts(count, vocabulary):
    return random.integers(vocabulary, size=(count, CHAT.tokens_in)).tolist()


def first_use(llm, folder, kind, vocabulary):
    def milliseconds(name):
        (prompt,) = prompts(1, vocabulary)
        start = time.perf_counter()
        llm.generate([prompt], ONE_TOKEN, name)
        took = 1000 * (time.perf_counter() - start)
        time.sleep(0.1)  # for its copy on disk to be made, as if the next tenant came later
        return round(took, 1)

    names = [f"{kind}-{index}" for index in range(2 + FIRST_USES)]
    first = list(map(milliseconds, names[:-1]))
    resident = statistics.median(map(milliseconds, names[:3]))
    llm.load_adapter("loaded", folder / names[-1])
    loaded = milliseconds("loaded")
    for name in (*names, "loaded"):
        llm.unload_adapter(name)
    return {
        "first_use": kind,
        "added_ms": round(statistics.median(first[1:]) - resident, 1),
        "added_ms_first_of_its_kind": round(first[0] - resident, 1),
        "added_ms_after_load_adapter": round(loaded - resident, 1),
        "resident_ms": resident,
        "first_ms": first[1:],
    }


def serve(llm, names, clients, tokens_out, vocabulary):
    """Output tokens a second, and the share of requests whose adapter had to be brought to the GPU."""
    params = SamplingParams(max_tokens=tokens_out, temperature=0, ignore_eos=True)
    (core,) = llm._engine.core_client.cores
    work, loads, start = prompts(len(names), vocabulary), core.stats().num_adapter_loads, time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        answers = list(pool.map(lambda prompt, name: llm.generate([prompt], params, name)[0], work, names))
    rate = sum(len(answer.token_ids) for answer in answers) / (time.perf_counter() - start)
    return rate, (core.stats().num_adapter_loads - loads) / len(names)


def make_resident(llm, names):
    llm.generate([[0]] * len(names), ONE_TOKEN, names)


def main(
    model: str, requests: int = 2000, adapters: int = 2000, max_loras: int = 200, clients: int = CHAT.requests,
    tokens_out: int = CHAT.tokens_out,
):  # fmt: skip
    checkpoint = Checkpoint.open(model, dummy=True)
    targets, vocabulary = describe_shards(checkpoint, Options(), "cpu")[0].targets, checkpoint.config.vocab_size
    names, odds = [f"tenant-{index}" for index in range(adapters)], 1 / np.arange(1, adapters + 1)
    drawn, earlier = (random.choice(names, count, p=odds / odds.sum()).tolist() for count in (requests, 50 * max_loras))
    distinct = list(dict.fromkeys(drawn))

    with tempfile.TemporaryDirectory(prefix="tp-runtime-") as folder, ThreadPoolExecutor(1) as writer:

        def start(adapter_slots):
            return LLM(
                model, load_format="dummy", adapter_dir=folder, max_loras=adapter_slots,
                max_num_seqs=clients, max_model_len=512, progress=False,
            )  # fmt: skip

        def all_resident(llm):
            make_resident(llm, distinct)
            rate, misses = serve(llm, drawn, clients, tokens_out, vocabulary)
            assert misses == 0
            return rate

        writing = writer.submit(write_adapters, Path(folder), targets, names)
        with start(max_loras) as llm:
            writing.result()
            for kind in ("lora", "dora"):
                print(json.dumps(first_use(llm, Path(folder), kind, vocabulary)), flush=True)
            make_resident(llm, list(dict.fromkeys(earlier))[:max_loras][::-1])  # the latest draw last
            rate, misses = serve(llm, drawn, clients, tokens_out, vocabulary)
            result = {"zipf_requests": requests, "distinct": len(distinct), "max_loras": max_loras}
            print(json.dumps(result | {"miss_rate": round(misses, 3), "rate": round(rate)}), flush=True)
            best = all_resident(llm) if len(distinct) <= max_loras else None
        if best is None:
            with start(len(distinct)) as llm:
                best = all_resident(llm)
    print(json.dumps({"all_resident": round(best), "share": round(rate / best, 3)}))


if __name__ == "__main__":
    typer.run(main)
