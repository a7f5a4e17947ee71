"""The perplexity table of docs/performance.md, on the prose of Python's `pydoc_data.topics`.

    python benchmarks/perplexity.py HuggingFaceTB/SmolLM2-135M-Instruct -tp 2 --engine cpu

The text's first tokens are scored through `LLM.score`. `quantize` calibrates on its second half.
"""

from __future__ import annotations

import argparse
import math
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from tp_runtime import LLM
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.quantizer import Job, quantize, texts
from tp_runtime.tokenizer import Tokenizer

SCHEMES = ("fp8", "w4a8-g128", "w4a8")
ROWS = ("none", "kv", *SCHEMES, "fp8+kv", *(f"quantize:{scheme}" for scheme in SCHEMES))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("-tp", type=int, default=2)
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--calibration-tokens", type=int, default=4096)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, help="ratios are to the first")
    given = parser.parse_args()
    checkpoint, text = Checkpoint.open(given.model), "\n".join(topics.values())
    positions = checkpoint.config.max_position_embeddings
    windows = texts.windows(text[: len(text) // 2], "the text", Tokenizer(checkpoint.folder), given.tokens, positions)
    first = None
    for row in given.rows:
        with tempfile.TemporaryDirectory() as name:
            model, parts, note = given.model, row.split("+"), ""
            if row.startswith("quantize:"):
                calibration, model, started = Path(name, "text.txt"), Path(name, "model"), time.monotonic()
                calibration.write_text(text[len(text) // 2 :], "utf-8")
                quantize(Job(given.model, row.split(":")[1], calibration, model, None, given.calibration_tokens, 64))
                note = f", written in {time.monotonic() - started:.0f} s"
            with LLM(
                model,
                given.tp,
                engine=given.engine,
                quantization=parts[0] if parts[0] in SCHEMES else None,
                kv_cache_dtype="fp8" if "kv" in parts else "auto",
                max_model_len=min(positions, texts.WINDOW),
            ) as llm:
                scores = [score for window in llm.score(windows) for score in window]
        perplexity = math.exp(-sum(scores) / len(scores))
        first = first or perplexity
        print(f"{row}: {perplexity:.3f} ({perplexity / first:.3f}x){note}", flush=True)


if __name__ == "__main__":
    main()
