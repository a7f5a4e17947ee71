"""What speculative decoding gains on real text, and what it costs. It prints JSON lines.

    python benchmarks/speculation.py gain HuggingFaceTB/SmolLM2-360M-Instruct question.jsonl
    python benchmarks/speculation.py cost benchmarks/shapes/8b

`gain` takes Spec-Bench's prompts (github.com/hemingkx/Spec-Bench), and answers the first turn of the first few in each
category, greedily. `cost` uses random weights and DoRA adapters. Both compare with the same ranks without drafts.
"""

import contextlib
import json
import statistics
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import typer

from tp_runtime import LLM, SamplingParams
from tp_runtime.benchmarking.adapters import load_random_adapters
from tp_runtime.benchmarking.offline import measure
from tp_runtime.benchmarking.workloads import WORKLOADS

app = typer.Typer()


@contextlib.contextmanager
def without_drafts(llm):
    scheduler = llm._engine.core_client.cores[0].scheduler
    while scheduler.in_flight:
        time.sleep(0.01)
    speculator, scheduler.speculator = scheduler.speculator, None
    yield
    scheduler.speculator = speculator


def answer_in_batches(llm, chats, params, batch_size):
    """Tokens, the steps that gave them, and seconds, prefill included."""
    began = time.perf_counter()
    batches = (chats[first : first + batch_size] for first in range(0, len(chats), batch_size))
    answers = [answer for batch in batches for answer in llm.chat(batch, params)]
    tokens = sum(len(answer.token_ids) for answer in answers)
    return tokens, tokens - sum(answer.num_accepted_tokens for answer in answers), time.perf_counter() - began


def report_gain(llm, questions, each, max_tokens, batch_size):
    categories = defaultdict(list)
    for question in map(json.loads, questions.read_text().splitlines()):
        categories[question["category"]].append([{"role": "user", "content": question["turns"][0]}])
    params, rows = SamplingParams(temperature=0, max_tokens=max_tokens), {}
    for name, chats in categories.items():
        with without_drafts(llm):
            llm.chat(chats[:each], replace(params, max_tokens=1))  # so that both runs find the prompts cached
            plain_tokens, _, plain_seconds = answer_in_batches(llm, chats[:each], params, batch_size)
        rows[name] = (*answer_in_batches(llm, chats[:each], params, batch_size), plain_tokens, plain_seconds)
    rows["all"] = tuple(map(sum, zip(*rows.values(), strict=True)))
    for name, (tokens, steps, seconds, plain_tokens, plain_seconds) in rows.items():
        rate, plain = tokens / seconds, plain_tokens / plain_seconds
        figures = {"tokens_per_step": round(tokens / steps, 2), "rate": round(rate), "plain_rate": round(plain)}
        print(json.dumps({"category": name, "tokens": tokens, **figures, "gain": round(rate / plain, 2)}), flush=True)


def step_milliseconds(llm, adapter):
    """Of one request whose answer is a single token, repeated, so that every draft is full and is accepted."""
    params = SamplingParams(max_tokens=256, temperature=0, logit_bias={7: 100})
    parts = [(time.perf_counter(), part.num_accepted_tokens) for part in llm.stream([7] * 128, params, adapter)]
    steps = [moment for moment, accepted in parts if not accepted][2:]
    return 1000 * (steps[-1] - steps[0]) / (len(steps) - 1)


def report_cost(llm, adapters, repeats):
    def both(run):
        with without_drafts(llm):
            plain = run()
        drafting = run()
        return {"plain": round(plain, 2), "with_drafts": round(drafting, 2), "ratio": round(drafting / plain, 3)}

    step = both(lambda: statistics.median(step_milliseconds(llm, adapters[0]) for _ in range(repeats)))
    print(json.dumps({"measure": "ms a step"} | step), flush=True)
    for name in ("single", "chat"):
        rates = both(lambda name=name: measure(llm, WORKLOADS[name], adapters, repeats, temperature=1.0))
        print(json.dumps({"measure": f"{name} at temperature 1"} | rates), flush=True)


@app.command()
def gain(model: str, questions: Path, each: int = 5, max_tokens: int = 256, batch_size: int = 1, options: str = "{}"):
    with LLM(model, speculative_config={"method": "suffix"}, progress=False, **json.loads(options)) as llm:
        report_gain(llm, questions, each, max_tokens, batch_size)


@app.command()
def cost(shape: str, drafts: int = 4, repeats: int = 3, options: str = "{}"):
    config = {"method": "suffix", "num_speculative_tokens": drafts}
    with LLM(shape, load_format="dummy", speculative_config=config, progress=False, **json.loads(options)) as llm:
        report_cost(llm, load_random_adapters(llm, 32, 16, dora=True), repeats)


if __name__ == "__main__":
    app()
