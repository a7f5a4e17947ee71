"""Tenants load a tiny float32 model while requests are cancelled, adapters replaced and ranks killed.

    python -m benchmarks.soak --minutes 20        # from the repository's root, with the `test` extra

It fails if a finished answer differs from that of its request run alone, if a request fails, if the driver's memory
grows, or if a block or a process is left. The batch, the KV cache and the adapter slots are all too small for the load.
"""

import contextlib
import itertools
import json
import logging
import queue
import random
import shutil
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import typer

from tests.support.faults import running, strike
from tests.support.models import Zoo
from tp_runtime import LLM, SamplingParams
from tp_runtime.core.tenant import Tenant
from tp_runtime.executor.launchers.ray_session import RaySession

OPTIONS = dict(
    engine="cpu", max_num_seqs=8, max_num_batched_tokens=96, max_loras=2, num_gpu_blocks_override=20, max_model_len=384,
    max_restarts=10, progress=False,
)  # fmt: skip
CLIENTS = [(Tenant("bulk"), 16), (Tenant("heavy", 3), 8), (Tenant("quiet"), 1), (None, 3)]  # with requests at a time
NAMES = [None, "a", "b", "c"]
MAX_GROWTH = 0.02  # of the driver's memory, from the run's second quarter to its last


def make_cases(generator):
    shared, cases = generator.choices(range(256), k=140), []
    sampling = [
        dict(temperature=0),
        dict(top_p=0.9),
        dict(temperature=0, repetition_penalty=1.3),
        dict(prompt_logprobs=0),
    ]
    for seed, settings in enumerate(6 * sampling):
        prompt = shared[: generator.choice([0, 70, 140])] + generator.choices(
            range(256), k=generator.choice([1, 9, 50])
        )
        tokens = generator.choice([1, 8, 8, 30, 30, 150])
        cases.append((prompt, SamplingParams(max_tokens=tokens, seed=seed, ignore_eos=True, **settings)))
    return cases


class Soak:
    def __init__(self, llm, adapters, seed):
        self.llm, self.engine, self.adapters, self.seed = llm, llm._engine, adapters, seed
        self.cases, self.done, self.counts = make_cases(random.Random(seed)), threading.Event(), Counter()
        self.pids, self._lock, self._sources = set(), threading.Lock(), {None: None}
        self.expected = {}
        for source in (None, *adapters):
            if source:
                self.replace("a", source)
            for number, (prompt, params) in enumerate(self.cases):
                self.expected[source, number] = llm.generate(prompt, params, source and "a")[0].token_ids
        for name, source in zip(NAMES[1:], itertools.cycle(adapters)):
            self.replace(name, source)

    def count(self, event):
        with self._lock:
            self.counts[event] += 1

    def replace(self, name, source):
        with self._lock:
            self.llm.load_adapter(name, self.adapters[source], replace=True)
            self._sources[name] = source

    def client(self, index):
        (tenant, depth), generator = CLIENTS[index], random.Random(f"{self.seed} {index}")
        outputs, unfinished = queue.SimpleQueue(), {}
        while unfinished or not self.done.is_set():
            while len(unfinished) < depth and not self.done.is_set():
                name, number = generator.choice(NAMES), generator.randrange(len(self.cases))
                with self._lock:
                    version, source = self.engine.resolve_adapter(name), self._sources[name]
                request = self.engine.make_request(*self.cases[number], version)
                request.tenant, request.streaming, key = tenant, tenant is None, object()
                unfinished[key] = request, self.expected[source, number], []
                self.engine.add_requests([request], lambda _, output, key=key: outputs.put((key, output)), True)
            if not unfinished:
                break
            if generator.random() < 0.004:
                self.engine.abort_requests([generator.choice(list(unfinished.values()))[0]])
            key, output = outputs.get(timeout=600)
            request, expected, tokens = unfinished[key]
            if isinstance(output, Exception):
                self.count("cancelled" if request.abort_requested else f"failed: {output}")
            else:
                tokens += output.token_ids
                if not output.finish_reason:
                    continue
                self.count("equal" if tokens == expected else "different")
            del unfinished[key]

    def disturb(self, seconds_between_kills):
        generator, cores = random.Random(self.seed), self.engine.core_client.cores
        while not self.done.wait(generator.expovariate(1)):
            self.pids.update(rank.pid for rank in self.llm.ranks())
            if generator.random() < 0.3:
                self.replace(generator.choice(NAMES[1:]), generator.choice(list(self.adapters)))
                self.count("replacements")
            if generator.random() < 1 / seconds_between_kills and self.engine.core_client.healthy:
                if generator.random() < 0.3:  # as a cleaner of old files would
                    with self._lock:
                        for folder in (cores[0]._supervisor.folder, RaySession._janitor.folder):
                            shutil.rmtree(folder, ignore_errors=True)
                    self.count("cleanings")
                with self._lock:
                    self.counts["preemptions before kills"] += sum(core.stats().num_preemptions for core in cores)
                strike(self.llm, generator.randrange(len(self.llm.ranks())))
                self.count("kills")

    def watch(self, minutes):
        """The driver's megabytes, 80 times in the run."""
        driver, samples = psutil.Process(), []
        for number in range(1, 81):
            time.sleep(60 * minutes / 80)
            samples.append(driver.memory_info().rss / 1e6)
            if number % 4 == 0:
                with self._lock:
                    state = {"minute": minutes * number / 80, "driver_mb": round(samples[-1], 1), **self.counts}
                ranks = []
                with contextlib.suppress(psutil.NoSuchProcess):
                    ranks = [round(psutil.Process(rank.pid).memory_info().rss / 1e6) for rank in self.llm.ranks()]
                print(json.dumps(state | {"rank_mb": ranks, "descriptors": driver.num_fds()}), flush=True)
        return samples


def main(
    minutes: float = 20, ranks: int = 2, groups: int = 1, seconds_between_kills: float = 40, seed: int = 0,
    options: str = "{}",
):  # fmt: skip
    given = OPTIONS | json.loads(options)
    logging.getLogger("tp_runtime").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        zoo = Zoo(Path(folder))
        with LLM(zoo.model("llama"), ranks, data_parallel_size=groups, **given) as llm, ThreadPoolExecutor(8) as pool:
            soak = Soak(llm, zoo.adapters("llama"), seed)
            jobs = [pool.submit(soak.client, index) for index in range(len(CLIENTS))]
            jobs.append(pool.submit(soak.disturb, seconds_between_kills))
            try:
                memory = soak.watch(minutes)
            finally:
                soak.done.set()
            for job in jobs:
                job.result()
            usage = max(core.stats().kv_cache_usage for core in llm._engine.core_client.cores)
    left = running(soak.pids | {child.pid for child in psutil.Process().children(recursive=True)})
    growth = statistics.median(memory[60:]) / statistics.median(memory[20:40]) - 1
    print(
        json.dumps({**soak.counts, "memory_growth": round(growth, 4), "kv_cache_usage": usage, "processes_left": left})
    )
    wrong = any(event.startswith(("different", "failed")) for event in soak.counts)
    sys.exit(1 if wrong or left or usage or growth > MAX_GROWTH else 0)


if __name__ == "__main__":
    typer.run(main)
