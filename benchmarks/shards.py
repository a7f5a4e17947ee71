"""Times rank 0's shard of a model on one GPU, without its collectives, and projects the speed of several GPUs.

python benchmarks/shards.py measure RESULTS.json     on a GPU
python benchmarks/shards.py tables RESULTS.json      the measured times, then the projection
"""

import functools
import json
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from step_profile import ShardRunner, blocks_for, microseconds, parse_step


class Steps(NamedTuple):
    """A workload as its average decode step and its prefill step, with the number of each."""

    decode: str
    num_decodes: int
    prefill: str
    num_prefills: int


SHAPES = Path(__file__).with_name("shapes")
RANKS = {"8b": (1, 2, 4, 8), "70b": (2, 4, 8), "qwen3-30b-a3b": (1, 2, 4, 8)}
LAYERS = 4
WORKLOADS = {
    "single": Steps("1x1@256", 255, "1x128@0", 1),
    "chat": Steps("64x1@256", 255, "64x128@0", 1),
    "bulk": Steps("256x1@1088", 127, "8x1024@0", 32),
}
STEPS = [steps.decode for steps in WORKLOADS.values()] + [steps.prefill for steps in WORKLOADS.values()]
# Assumed of NCCL's all-reduce over NVLink. Neither has been measured.
LATENCY_US, BUS_BYTES_PER_US = 15, 350_000


def time_shard(shape: str, ranks: int) -> dict[str, float]:
    """Microseconds for one layer at each step, and for the LM head at each decode step.

    With experts, also the mean number that a layer reads, since random weights decide the routing.
    """
    options = {"tensor_parallel_size": ranks, "max_model_len": 2048}  # no step is longer, and cuDNN need not compile
    runner = ShardRunner(str(SHAPES / shape), LAYERS, torch.device("cuda"), **options)
    runner.load(blocks_for(STEPS), 32, 16)
    batches = [runner.batch(step, 32) for step in STEPS]
    runner.compile(batches)
    graphs = zip(STEPS, map(runner.capture, batches), strict=True)
    times = {step: microseconds(graph.replay) / LAYERS for step, graph in graphs}
    for step, batch in zip(STEPS, batches, strict=True):
        if counts := runner.experts_in_use(batch):
            times[f"experts {step}"] = statistics.mean(counts)
    head = runner.stored["lm_head.weight:weight"]
    for step, *_ in WORKLOADS.values():
        hidden = head[: len(parse_step(step))].clone()
        times[f"head {step}"] = microseconds(functools.partial(torch.matmul, hidden, head.T))
    return {step: round(time, 1) for step, time in times.items()}


def read_config(shape: str) -> dict:
    return json.loads((SHAPES / shape / "config.json").read_text())


def all_reduces(shape: str, ranks: int, step: str) -> float:
    """The assumed microseconds of a layer's two."""
    tokens = sum(count for count, _ in parse_step(step))
    sent = 2 * (ranks - 1) / ranks * tokens * read_config(shape)["hidden_size"] * 2
    return 2 * (LATENCY_US + sent / BUS_BYTES_PER_US) if ranks > 1 else 0


def project(shape: str, ranks: int, times: dict[str, float], workload: str) -> float:
    """Output tokens a second, if nothing hides the all-reduces."""

    def layers(step: str) -> float:
        return read_config(shape)["num_hidden_layers"] * (times[step] + all_reduces(shape, ranks, step))

    decode, decodes, prefill, prefills = WORKLOADS[workload]
    total = decodes * (layers(decode) + times[f"head {decode}"]) + prefills * layers(prefill)
    return 1e6 * len(parse_step(decode)) * (decodes + 1) / total


def measured_row(shape: str, ranks: int, times: dict[str, float]) -> dict[str, str]:
    return {f"`{step}`": f"{times[step]:,.0f}" for step in STEPS}


def projected_row(shape: str, ranks: int, times: dict[str, float]) -> dict[str, str]:
    row = {f"`{workload}`": f"{project(shape, ranks, times, workload):,.0f}" for workload in WORKLOADS}
    step = WORKLOADS["single"].decode
    waiting = all_reduces(shape, ranks, step)
    return row | {"All-reduces' share of a layer, for one token": f"{waiting / (waiting + times[step]):.0%}"}


def print_tables(results: dict[str, dict[str, dict[str, float]]]) -> None:
    for make_row in (measured_row, projected_row):
        rows = [
            {"Shape": shape.upper().replace("QWEN", "Qwen"), "Ranks": ranks} | make_row(shape, int(ranks), times)
            for shape in results
            for ranks, times in results[shape].items()
        ]
        print("|", " | ".join(rows[0]), "|")
        print("|---" * len(rows[0]) + "|")
        for row in rows:
            print("|", " | ".join(row.values()), "|")
        print()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["measure", path]:
            torch.cuda.set_stream(torch.cuda.Stream())
            results = {shape: {ranks: time_shard(shape, ranks) for ranks in RANKS[shape]} for shape in RANKS}
            Path(path).write_text(json.dumps(results, indent=1) + "\n")
        case ["tables", path]:
            print_tables(json.loads(Path(path).read_text()))
        case _:
            sys.exit(__doc__)
