"""The driver's memory for thousands of registered adapters. It needs no GPU, and prints JSON lines.

    python benchmarks/adapter_memory.py benchmarks/shapes/8b

The driver holds only metadata, so the model keeps its layers and modules but is made narrow.
"""

import gc
import json
import os
import tempfile
import time
from pathlib import Path

import psutil
import typer

from tp_runtime import LLM
from tp_runtime.benchmarking.adapters import write_random_adapter

NARROW = dict(hidden_size=16, intermediate_size=16, head_dim=8, num_attention_heads=2, num_key_value_heads=2)


def report(way, count, register):
    gc.collect()
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    register()
    grown, seconds = psutil.Process().memory_info().rss - before, time.perf_counter() - start
    print(json.dumps({"way": way, "adapters": count, "mb": round(grown / 1e6, 1), "s": round(seconds)}), flush=True)


def main(model: Path, adapters: int = 10_000, shapes: int = 1):
    """`shapes` is the number of different configurations. Adapters with equal ones share their metadata."""
    with tempfile.TemporaryDirectory(prefix="tp-runtime-") as temporary:
        narrow, tenants = Path(temporary), Path(temporary, "tenants")
        (narrow / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | NARROW))
        tenants.mkdir()
        with LLM(narrow, load_format="dummy", engine="cpu", max_model_len=64, adapter_dir=tenants) as llm:
            write_random_adapter(narrow / "first", llm._engine.executor_config.ranks[0].shard.targets, 0, 8, False)
            config = json.loads((narrow / "first/adapter_config.json").read_text())
            folders = [tenants / f"tenant-{index}" for index in range(adapters)]
            for index, folder in enumerate(folders):
                folder.mkdir()
                (folder / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": 1 + index % shapes}))
                os.link(narrow / "first/adapter_model.safetensors", folder / "adapter_model.safetensors")

            def load_all():
                for folder in folders:
                    llm.load_adapter(f"{folder.name}+", folder)

            report("load_adapter", adapters, load_all)
            report("adapter_dir", adapters, llm.adapters)


if __name__ == "__main__":
    typer.run(main)
