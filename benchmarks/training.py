"""What a trainer waits for between rollouts: replacing an adapter, sleeping and waking up. It prints JSON lines.

    python benchmarks/training.py benchmarks/shapes/8b

The weights are random. The ranks must be on this machine's GPUs, and their memory is what nvidia-smi says of them.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from tp_runtime import LLM, SamplingParams
from tp_runtime.benchmarking.adapters import write_random_adapter

GREEDY = SamplingParams(max_tokens=16, temperature=0, ignore_eos=True, detokenize=False)


def report(**figures: Any) -> None:
    print(json.dumps(figures), flush=True)


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return round(time.perf_counter() - start, 4)


def trainers_tensors(llm: LLM, rank: int, dora: bool) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    with tempfile.TemporaryDirectory(prefix="tp-runtime-") as name:
        folder = Path(name)
        write_random_adapter(folder, llm._engine.executor_config.ranks[0].shard.targets, 0, rank, dora)
        return load_file(folder / "adapter_model.safetensors"), json.loads((folder / "adapter_config.json").read_text())


def time_replacing(llm: LLM, rank: int, dora: bool, device: str, dtype: torch.dtype) -> None:
    """The adapter is pinned, so the call returns when it has made a token on the ranks."""
    saved, config = trainers_tensors(llm, rank, dora)
    tensors = {key: tensor.to(device, dtype) for key, tensor in saved.items()}
    times = [seconds(lambda: llm.load_adapter("policy", tensors, True, config=config, pin=True)) for _ in range(8)]
    source = f"{dtype} on {device}".removeprefix("torch.")
    median = round(statistics.median(times[1:]), 4)
    report(replace="dora" if dora else "lora", source=source, first_s=times[0], median_s=median, max_s=max(times[1:]))


def held_gb(llm: LLM) -> float:
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    rows = (line.split(", ") for line in subprocess.check_output(query, text=True).splitlines())
    pids = {str(rank.pid) for rank in llm.ranks()}
    return round(sum(int(mib) for pid, mib in rows if pid in pids) * 2**20 / 1e9, 2)


def time_sleeping(llm: LLM) -> None:
    """`wake_s` includes bringing back the pinned adapter. `tensors_gb` leaves out CUDA's own memory."""

    def answers() -> list[list[int]]:
        return [answer.token_ids for answer in llm.generate([[1, 2, 3]] * 2, GREEDY, [None, "policy"])]

    def memory() -> dict[str, float]:
        return {"held_gb": held_gb(llm), "tensors_gb": round(sum(rank.memory.total for rank in llm.ranks()) / 1e9, 2)}

    expected = answers()
    for _ in range(3):
        awake, sleep_s = memory(), seconds(llm.sleep)
        asleep, wake_s = memory(), seconds(llm.wake_up)
        report(awake=awake, asleep=asleep, sleep_s=sleep_s, wake_s=wake_s, same_answers=answers() == expected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--rank", type=int, default=32, help="of the adapter")
    parser.add_argument("--options", type=json.loads, default={}, help="options of LLM, as JSON")
    given = parser.parse_args()
    os.environ["RAY_ADDRESS"] = "local"
    with LLM(given.model, load_format="dummy", engine="cuda", **{"max_lora_rank": given.rank, **given.options}) as llm:
        for dora in (False, True):
            for device, dtype in (("cuda", torch.float32), ("cuda", torch.bfloat16), ("cpu", torch.float32)):
                time_replacing(llm, given.rank, dora, device, dtype)
        time_sleeping(llm)


if __name__ == "__main__":
    main()
