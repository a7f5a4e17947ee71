"""Measures each rank's peak private host memory while 2 CPU ranks load generated safetensors files.

    python benchmarks/load_memory.py FOLDER [LAYERS]

It writes LAYERS layers of the 8B shape (14 make 8.2 GB) into FOLDER. On the CPU the shard itself is host memory.
"""

import json
import sys
import threading
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file

from tp_runtime import LLM
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.loader.executor_config import describe_shards
from tp_runtime.options import Options


def write_model(folder: Path, **changes: int) -> Path:
    config = json.loads((Path(__file__).parent / "shapes/8b/config.json").read_text()) | changes
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (shard,) = describe_shards(Checkpoint.open(folder, dummy=True), Options(), "cuda")
    for number, target in enumerate(shard.targets):
        weight = torch.full(target.shape, 0.01, dtype=torch.bfloat16)
        save_file({f"{target.name}.weight": weight}, folder / f"model-{number:05}.safetensors")
    return folder


def peaks(model: Path) -> list[tuple[int, int]]:
    """Each rank's weights, and the most resident memory that it did not share, sampled every 10 ms."""
    seen: dict[int, int] = {}
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            for process in psutil.Process().children(recursive=True):
                try:
                    memory = process.memory_info()
                except psutil.Error:
                    continue
                seen[process.pid] = max(seen.get(process.pid, 0), memory.rss - memory.shared)

    threading.Thread(target=watch, daemon=True).start()
    with LLM(model, 2, engine="cpu", dtype="bfloat16", max_model_len=1024, max_num_seqs=1) as llm:
        done.set()
        return [(rank.memory.weights, seen[rank.pid]) for rank in llm.ranks()]


if __name__ == "__main__":
    root, layers = Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 14
    tiny = write_model(root / "tiny", num_hidden_layers=1, hidden_size=64, intermediate_size=64, vocab_size=64)
    large = write_model(root / "large", num_hidden_layers=layers)
    print(f"{sum(file.stat().st_size for file in large.iterdir()) / 1e9:.2f} GB of files")
    for rank, ((_, idle), (weights, peak)) in enumerate(zip(peaks(tiny), peaks(large), strict=True)):
        print(
            f"rank {rank}: shard {weights / 1e9:.2f} GB, idle {idle / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB, "
            f"which is {(peak - idle - weights) / 1e9:.2f} GB over both"
        )
