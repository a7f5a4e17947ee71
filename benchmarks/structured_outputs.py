"""What a JSON schema costs: throughput with one on every request, and the first token under one that is new.

    python benchmarks/structured_outputs.py benchmarks/shapes/8b HuggingFaceTB/SmolLM2-135M-Instruct

The weights are random. The second argument gives a real tokenizer, which made-up words pad to the model's vocabulary.
"""

from __future__ import annotations

import argparse
import itertools
import json
import shutil
import statistics
import string
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import transformers

from tp_runtime import LLM, SamplingParams, StructuredOutputsParams
from tp_runtime.benchmarking.adapters import load_random_adapters
from tp_runtime.benchmarking.offline import measure
from tp_runtime.benchmarking.workloads import WORKLOADS


def schema(variant: int = 0) -> StructuredOutputsParams:
    """More records than fit in an answer, with values so short that a random model passes through every state."""
    fields: dict[str, Any] = {
        f"name_{variant}": {"type": "string", "maxLength": 40},
        "born": {"type": "string", "format": "date"},
        "score": {"type": "integer", "minimum": 0, "maximum": 1000 + variant},
        "status": {"enum": ["open", "closed", "unknown"]},
        "tags": {"type": "array", "items": {"type": "string", "maxLength": 12}, "maxItems": 3},
    }
    record = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
    return StructuredOutputsParams(json={"type": "array", "items": record, "minItems": 100})


def write_model(shape: Path, tokenizer: str, folder: Path) -> Path:
    size = json.loads(Path(shutil.copy(shape / "config.json", folder)).read_text())["vocab_size"]
    transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    settings = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = settings["model"]["vocab"]
    words = ("Ġ" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
    while len(vocabulary) < size:
        vocabulary.setdefault(next(words), len(vocabulary))
    (folder / "tokenizer.json").write_text(json.dumps(settings))
    return folder


def first_token_ms(llm: LLM, constraint: StructuredOutputsParams | None) -> float:
    start = time.perf_counter()
    llm.generate([1, 2, 3], SamplingParams(max_tokens=1, structured_outputs=constraint))
    return 1000 * (time.perf_counter() - start)


def gaps_ms(llm: LLM, constraints: list[StructuredOutputsParams | None]) -> dict[str, float]:
    """Between the tokens of a stream with no schema, while short requests with these come one after another."""

    def stream() -> list[float]:
        return [time.perf_counter() for _ in llm.stream([4, 5, 6], SamplingParams(max_tokens=100, ignore_eos=True))]

    with ThreadPoolExecutor(1) as pool:
        times = pool.submit(stream)
        for constraint in constraints:
            first_token_ms(llm, constraint)
    gaps = [1000 * (after - before) for before, after in itertools.pairwise(times.result())]
    return {"median": round(statistics.median(gaps), 1), "max": round(max(gaps), 1)}


def report(llm: LLM, adapters: list[str], repeats: int) -> None:
    tokenizer = llm._engine.tokenizer
    for token_id in range(llm._engine.checkpoint.config.vocab_size):
        tokenizer.token_bytes(token_id)  # fills a cache, whose misses would slow the free answers more
    plain = measure(llm, WORKLOADS["chat"], adapters, repeats)
    constrained = measure(llm, WORKLOADS["chat"], adapters, repeats, structured_outputs=schema())
    print(json.dumps({"chat": round(plain), "with_schema": round(constrained), "share": round(constrained / plain, 3)}))
    for name, make in (("no schema", lambda variant: None), ("new schemas", schema)):
        first_tokens = [first_token_ms(llm, make(variant)) for variant in range(1, 21)]
        row = {"first_token_ms": round(statistics.median(first_tokens), 1), "slowest": round(max(first_tokens), 1)}
        others = gaps_ms(llm, [make(variant) for variant in range(21, 41)])
        print(json.dumps({"requests": name, **row, "other_stream_ms": others}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", type=Path)
    parser.add_argument("tokenizer")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        LLM(write_model(given.shape, given.tokenizer, Path(folder)), load_format="dummy") as llm,
    ):
        report(llm, load_random_adapters(llm, 32, 16, dora=True), given.repeats)


if __name__ == "__main__":
    main()
