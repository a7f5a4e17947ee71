"""What top-p sampling costs over greedy decoding, on a GPU. It prints JSON lines.

python benchmarks/sampling.py kernel                        the sampling kernel alone
python benchmarks/sampling.py rates MODEL [OPTIONS_JSON]    `single` and `chat`, with random weights and DoRA adapters
"""

import json
import sys

import torch
from step_profile import microseconds

from tp_plugins.adapter_table import AdapterTable
from tp_plugins.batch import Sequences
from tp_plugins.metadata import Limits, MetadataBuilder
from tp_plugins.sampling import TopKTopPSample
from tp_runtime import LLM
from tp_runtime.benchmarking.adapters import load_random_adapters
from tp_runtime.benchmarking.offline import measure
from tp_runtime.benchmarking.workloads import WORKLOADS

TEMPERATURE, TOP_P, TOP_K = 0.8, 0.95, 50
ROWS, VOCAB_SIZE = 64, 128_256
LAUNCHES = 10  # in one CUDA graph, since Python takes about as long to launch the kernel as it takes to run


def kernel_inputs(device: torch.device) -> dict[str, dict[str, torch.Tensor]]:
    def inputs(logits: torch.Tensor, top_k: int = VOCAB_SIZE, top_p: float = 1.0) -> dict[str, torch.Tensor]:
        settings = [(TEMPERATURE, top_k, top_p, noise, 0, 0) for noise in torch.rand(ROWS).tolist()]
        return {"logits": logits.to(device), "settings": torch.tensor(settings, dtype=torch.float64, device=device)}

    flat = torch.randn(ROWS, VOCAB_SIZE)
    peaked = -2 * TEMPERATURE * (flat.argsort(1) + 1).float().log()  # probabilities fall as the square of their rank
    return {
        "no cut": inputs(flat),
        "top-p, peaked": inputs(peaked, top_p=TOP_P),
        "top-k and top-p, flat": inputs(flat, TOP_K, TOP_P),
        "top-p, flat": inputs(flat, top_p=TOP_P),
    }


def time_kernel(device: torch.device) -> None:
    metadata_builder = MetadataBuilder(Limits(tokens=1, sequences=1), AdapterTable(1, 1, 1, device))
    batch = metadata_builder.build(Sequences([0], [1], [0], [0], [[]]))
    for case, inputs in kernel_inputs(device).items():
        TopKTopPSample().run(batch, inputs)  # compiles it
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for _ in range(LAUNCHES):
                TopKTopPSample().run(batch, inputs)
        print(json.dumps({"case": case, "us": round(microseconds(graph.replay) / LAUNCHES, 1)}), flush=True)


def compare_rates(llm: LLM, adapters: list[str], repeats: int = 3) -> None:
    for name in ("single", "chat"):
        greedy = measure(llm, WORKLOADS[name], adapters, repeats)
        sampled = measure(llm, WORKLOADS[name], adapters, repeats, temperature=TEMPERATURE, top_p=TOP_P)
        row = {"workload": name, "greedy": round(greedy), "top_p": round(sampled), "share": round(sampled / greedy, 3)}
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["kernel"]:
            time_kernel(torch.device("cuda"))
        case ["rates", model, *rest] if len(rest) <= 1:
            options = json.loads(rest[0]) if rest else {}
            with LLM(model, load_format="dummy", **options) as llm:
                compare_rates(llm, load_random_adapters(llm, 32, 16, dora=True))
        case _:
            sys.exit(__doc__)
