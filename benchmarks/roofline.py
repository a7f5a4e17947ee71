"""The most output tokens a second that this GPU allows for each workload, with 32 rank-16 DoRA adapters.

    python benchmarks/roofline.py benchmarks/shapes/8b

It measures the memory bandwidth and cuBLAS's rates. Decoding is then charged only for the bytes that it must read
(weights, adapters and a 16-bit KV cache), and prefill only for its GEMMs. It prints JSON lines.
"""

import json
import math
import sys

import torch
from step_profile import microseconds

from tp_runtime.benchmarking.adapters import PROJECTIONS
from tp_runtime.benchmarking.workloads import WORKLOADS
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.loader.executor_config import describe_shards
from tp_runtime.options import Options

ADAPTERS, LORA_RANK = 32, 16


def measure_card() -> tuple[float, float, float]:
    """Bytes read a second, then operations a second in bfloat16 and in FP8."""
    data = torch.randn(1 << 30, device="cuda")
    x, weight = (torch.randn(rows, 4096, device="cuda", dtype=torch.bfloat16) for rows in (8192, 28672))
    x8, weight8, scale = x.to(torch.float8_e4m3fn), weight.to(torch.float8_e4m3fn), torch.ones((), device="cuda")
    operations = 2 * len(x) * weight.numel()
    return (
        1e6 * data.nbytes / microseconds(data.sum),
        1e6 * operations / microseconds(lambda: x @ weight.T),
        1e6 * operations / microseconds(lambda: torch._scaled_mm(x8, weight8.T, scale, scale, out_dtype=x.dtype)),
    )


def limits(checkpoint: Checkpoint, quantization: str | None, bandwidth: float, flops: float) -> dict[str, int]:
    config = checkpoint.config
    (shard,) = describe_shards(checkpoint, Options.parse({"quantization": quantization}), "cuda")
    shapes = [target.shape for target in shard.targets if target.name.endswith(PROJECTIONS)]
    embedding_bytes = 0 if config.tie_word_embeddings else 2 * config.vocab_size * config.hidden_size
    adapter_bytes = sum(2 * LORA_RANK * (outputs + inputs) + 4 * outputs for outputs, inputs in shapes)
    token_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    rates = {}
    for name in ("single", "chat", "bulk"):  # in these, attention is a small part of prefill
        workload = WORKLOADS[name]
        kv_bytes = workload.requests * (workload.tokens_in + workload.tokens_out / 2) * token_bytes
        step_bytes = shard.weight_bytes - embedding_bytes + min(workload.requests, ADAPTERS) * adapter_bytes + kv_bytes
        prefill = 2 * sum(map(math.prod, shapes)) * workload.requests * workload.tokens_in / flops
        decode = (workload.tokens_out - 1) * step_bytes / bandwidth
        rates[name] = round(workload.requests * workload.tokens_out / (prefill + decode))
    return rates


def main(model: str) -> None:
    checkpoint = Checkpoint.open(model, dummy=True)
    bandwidth, bf16, fp8 = measure_card()
    card = {"terabytes_per_second": bandwidth, "bf16_teraflops": bf16, "fp8_teraflops": fp8}
    print(json.dumps({name: round(value / 1e12, 2) for name, value in card.items()}))
    for quantization, flops in ((None, bf16), ("fp8", fp8), ("w4a8", fp8)):  # int8 has FP8's peak rate
        print(json.dumps({"quantization": quantization} | limits(checkpoint, quantization, bandwidth, flops)))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
