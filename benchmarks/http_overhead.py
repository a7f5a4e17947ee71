"""A workload's rate when streamed over HTTP, beside its offline rate on the same ranks.

    python benchmarks/http_overhead.py benchmarks/shapes/8b

The weights are random. A model with no tokenizer gets a byte-level one of its vocabulary's size, made of short words,
so that both rates include decoding to text. The client is that of `tp-runtime bench --url`, in a process of its own.
"""

import argparse
import asyncio
import gc
import itertools
import json
import math
import multiprocessing
import os
import shutil
import string
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tp_runtime import LLM, AsyncLLM
from tp_runtime.benchmarking.adapters import load_random_adapters
from tp_runtime.benchmarking.offline import measure
from tp_runtime.benchmarking.traffic import Client
from tp_runtime.benchmarking.workloads import WORKLOADS
from tp_runtime.openai.server import listening
from tp_runtime.openai.server.settings import Settings


def with_tokenizer(model, folder):
    if (model / "tokenizer.json").exists():
        return model
    size = json.loads(Path(shutil.copy(model / "config.json", folder)).read_text())["vocab_size"]
    words = ("Ġ" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
    pieces = itertools.islice(itertools.chain(pre_tokenizers.ByteLevel.alphabet(), words), size)
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return folder


def drive(url, workload, adapters, repeats):
    start = time.process_time()
    return asyncio.run(Client(url).measure(workload, adapters, math.inf, repeats)), time.process_time() - start


async def over_http(llm, pool, *job):
    """The client's figures, and the CPU seconds of the event loop and of the client."""
    same_ranks = object.__new__(AsyncLLM)
    same_ranks._engine = llm._engine
    server = listening.Server(same_ranks, Settings(base_names=["base"]))
    with listening.bind("127.0.0.1", 0) as listener:
        listener.listen(server.config.backlog)
        serving, start = asyncio.create_task(server.serve([listener])), time.thread_time()
        figures, client = await asyncio.wrap_future(pool.submit(drive, listening.url_of(listener), *job))
        loop = time.thread_time() - start
        server.should_exit = True
        await serving
    return figures, loop, client


def end_with_parent():
    threading.Thread(target=lambda: (multiprocessing.parent_process().join(), os._exit(1)), daemon=True).start()


def client_pool():
    """Make it first, so that the client's imports go on while the model loads."""
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=end_with_parent)
    pool.submit(int)
    return pool


def report(phase, **figures):
    print(
        json.dumps({"phase": phase, "at_s": round(time.time() - psutil.Process().create_time(), 1)} | figures),
        flush=True,
    )


def compare(llm, adapters, pool, repeats, workload):
    gc.freeze()  # as the server does
    report("ready")
    offline = measure(llm, workload, adapters, repeats)
    report("offline", tokens_per_second=round(offline, 1))
    figures, loop, client = asyncio.run(over_http(llm, pool, workload, adapters, repeats))
    tokens = repeats * workload.requests * workload.tokens_out
    costs = {"loop": round(1e6 * loop / tokens), "client": round(1e6 * client / tokens)}
    report("http", **figures, share_of_offline=round(figures["tokens_per_second"] / offline, 3), cpu_us_per_token=costs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--workload", choices=WORKLOADS, default="chat")
    parser.add_argument("--adapters", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--options", type=json.loads, default={}, help="LLM's options, as JSON")
    arguments = parser.parse_args()
    report("imported")
    with client_pool() as pool, tempfile.TemporaryDirectory() as folder:
        model = with_tokenizer(arguments.model, Path(folder))
        report("tokenizer written")
        with LLM(model, load_format="dummy", **arguments.options) as llm:
            report("started")
            adapters = load_random_adapters(llm, arguments.adapters, 16, dora=True)
            compare(llm, adapters, pool, arguments.repeats, WORKLOADS[arguments.workload])


if __name__ == "__main__":
    main()
