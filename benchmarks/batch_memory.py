"""The driver's peak memory in `tp-runtime batch`, on 10,000 short lines and on 100,000.

    python benchmarks/batch_memory.py

The model is a one-layer Llama with random weights on a CPU rank, since only the driver is measured. The exit status is
1 if the larger job takes more than 1.2 times the memory of the smaller.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

CONFIG = dict(
    model_type="llama", architectures=["LlamaForCausalLM"], vocab_size=256, hidden_size=32, intermediate_size=32,
    num_hidden_layers=1, num_attention_heads=1, max_position_embeddings=64,
)  # fmt: skip


def measure(folder, count):
    source, output = folder / f"in-{count}.jsonl", folder / f"out-{count}.jsonl"
    with source.open("w") as file:
        for index in range(count):
            body = {"prompt": list(index.to_bytes(4)), "max_tokens": 1, "temperature": 0}
            print(json.dumps({"custom_id": f"request-{index}", "url": "/v1/completions", "body": body}), file=file)
    command = ["batch", folder, "--input", source, "--output", output, "--engine", "cpu", "--load-format", "dummy"]
    start, resident, private = time.perf_counter(), 0, 0
    with psutil.Popen([sys.executable, "-m", "tp_runtime", *command], stdin=subprocess.DEVNULL) as driver:
        while driver.poll() is None:
            memory = driver.memory_info()
            resident, private = max(resident, memory.rss), max(private, memory.rss - memory.shared)
            time.sleep(0.05)
    with output.open() as file:
        answered = sum(json.loads(line)["error"] is None for line in file)
    if driver.returncode or answered != count:
        sys.exit(f"the job answered {answered} of {count} lines")
    figures = {"lines": count, "resident_mb": resident / 1e6, "private_mb": private / 1e6}
    print(
        json.dumps(
            {name: round(value, 1) for name, value in (figures | {"seconds": time.perf_counter() - start}).items()}
        )
    )
    return resident


def main():
    with tempfile.TemporaryDirectory() as name:
        Path(name, "config.json").write_text(json.dumps(CONFIG))
        small, large = (measure(Path(name), count) for count in (10_000, 100_000))
    print(json.dumps({"ratio": round(large / small, 3)}))
    sys.exit(large > 1.2 * small)


if __name__ == "__main__":
    main()
