"""The workloads of `tp-runtime bench` on vLLM's offline `LLM`, with random weights and LoRA adapters.

    python benchmarks/vllm_baseline.py benchmarks/shapes/8b --adapters 32

It needs vLLM installed beside tp-runtime, and prints JSON lines. `--adapters 0` turns vLLM's LoRA support off.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from tp_runtime.benchmarking.adapters import write_random_adapter
from tp_runtime.benchmarking.workloads import WORKLOADS, Workload
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.loader.executor_config import describe_shards
from tp_runtime.options import Options

LORA_RANK = 16

OFFLINE = ["single", "chat", "bulk", "long", "deep"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--adapters", type=int, default=32)
    parser.add_argument("--quantization", choices=["fp8"])
    parser.add_argument("--workloads", nargs="+", choices=OFFLINE, default=OFFLINE[:3])
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    checkpoint, random = Checkpoint.open(given.model, dummy=True), np.random.default_rng(0)
    (shard,) = describe_shards(checkpoint, Options(), "cuda")
    lora = dict(enable_lora=True, max_loras=given.adapters, max_lora_rank=LORA_RANK) if given.adapters else {}
    longest = max(WORKLOADS[name].tokens_in + WORKLOADS[name].tokens_out for name in given.workloads)
    llm = LLM(
        given.model, load_format="dummy", skip_tokenizer_init=True, quantization=given.quantization,
        enable_prefix_caching=False, max_model_len=max(2048, longest), max_num_seqs=256, **lora,
    )  # fmt: skip

    def rate(workload: Workload, adapters: list[LoRARequest]) -> float:
        ids = random.integers(checkpoint.config.vocab_size, size=(workload.requests, workload.tokens_in)).tolist()
        params = SamplingParams(max_tokens=workload.tokens_out, temperature=0, ignore_eos=True, detokenize=False)
        in_turn = [adapters[index % len(adapters)] for index in range(len(ids))] if adapters else None
        start = time.perf_counter()
        results = llm.generate([{"prompt_token_ids": row} for row in ids], params, lora_request=in_turn, use_tqdm=False)
        return sum(len(result.outputs[0].token_ids) for result in results) / (time.perf_counter() - start)

    with tempfile.TemporaryDirectory() as folder:
        adapters = []
        for number in range(1, given.adapters + 1):
            write_random_adapter(path := Path(folder, str(number)), shard.targets, number, LORA_RANK, dora=False)
            adapters.append(LoRARequest(path.name, number, str(path)))
        for name in given.workloads:
            _warm_up, *rates = (rate(WORKLOADS[name], adapters) for _ in range(1 + given.repeats))
            print(json.dumps({"workload": name, "tokens_per_second": round(statistics.median(rates), 1)}), flush=True)


if __name__ == "__main__":
    main()
