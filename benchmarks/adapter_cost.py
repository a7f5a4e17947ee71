"""Measures `chat` against the number of distinct DoRA adapters and against their rank, and draws both.

python benchmarks/adapter_cost.py measure MODEL RESULTS.json     on a GPU
python benchmarks/adapter_cost.py draw RESULTS.json PLOT.svg     needs matplotlib
"""

import json
import sys
from pathlib import Path

from tp_runtime import LLM
from tp_runtime.benchmarking.adapters import load_random_adapters
from tp_runtime.benchmarking.offline import measure
from tp_runtime.benchmarking.workloads import WORKLOADS

COUNTS, RANKS, ADAPTERS_AT_EACH_RANK = (0, 1, 4, 8, 16, 32), (8, 16, 32, 64), 8
REPEATS = 2
VLLM = {0: 7511, 32: 2774}  # docs/performance.md says where these come from


def curves(llm: LLM) -> dict[str, dict[int, int]]:
    names = load_random_adapters(llm, max(COUNTS), 16, dora=True)
    by_count = {count: round(measure(llm, WORKLOADS["chat"], names[:count], repeats=REPEATS)) for count in COUNTS}
    by_rank = {}
    for rank in RANKS:
        for name in names:
            llm.unload_adapter(name)
        names = load_random_adapters(llm, ADAPTERS_AT_EACH_RANK, rank, dora=True)
        by_rank[rank] = round(measure(llm, WORKLOADS["chat"], names, repeats=REPEATS))
    return {"by_count": by_count, "by_rank": by_rank}


def draw(results: dict[str, dict[str, float]], path: str) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    labels = {"by_count": "distinct adapters of rank 16", "by_rank": f"rank of {ADAPTERS_AT_EACH_RANK} adapters"}
    size = 4.6 * len(results), 3.2
    figure, (row,) = pyplot.subplots(1, len(results), figsize=size, sharey=True, squeeze=False, layout="constrained")
    for axes, (name, curve) in zip(row, results.items(), strict=True):
        axes.plot(list(map(int, curve)), list(curve.values()), "o-", label="tp-runtime, DoRA")
        axes.set(xticks=list(map(int, curve)), xlabel=labels[name])
        axes.grid(alpha=0.3)
    row[0].plot(list(VLLM), list(VLLM.values()), "s", label="vLLM 0.26.0, LoRA")
    row[0].set(ylabel="output tokens a second", ylim=(0, 9500))
    row[0].legend(loc="lower left")
    figure.suptitle("64 requests, Llama-3.1-8B's shape in bfloat16, one H100")
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["measure", model, results]:
            with LLM(model, load_format="dummy") as llm:
                Path(results).write_text(json.dumps(curves(llm), indent=1) + "\n")
        case ["draw", results, plot]:
            draw(json.loads(Path(results).read_text()), plot)
        case _:
            sys.exit(__doc__)
