"""The most output tokens a second that this GPU allows for each workload, with 32 rank-16 DoRA adapters.

    python benchmarks/roofline.py benchmarks/shapes/8b

It measures the memory bandwidth and cuBLAS's rates. Decoding is then charged only for the bytes that it must read
(weights, adapters, a 16-bit KV cache within each layer's window, and recurrent state, which it also writes), and
prefill only for its GEMMs. It prints JSON lines.
"""

import json
import math
import sys

import torch
from step_profile import microseconds

from tp_plugins.attention import PagedAttention
from tp_plugins.batch import BLOCK_SIZE
from tp_plugins.cache import CacheGroup, StateSpec
from tp_runtime.benchmarking.workloads import WORKLOADS
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.loader.executor_config import describe_shards
from tp_runtime.options import Options
from tp_workers.ir.graph import Shard
from tp_workers.weights.loaders import Angles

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


def cache_bytes(shard: Shard, context: float) -> float:
    """That a step moves for one sequence. A layer that shares another's KV cache reads it again."""
    specs = shard.cache_specs
    attention = [specs[node.op.cache] for node in shard.graphs["body"].nodes if isinstance(node.op, PagedAttention)]
    kv = sum(CacheGroup(spec).layer_bytes * min(context, CacheGroup(spec).window or context) for spec in attention)
    states = [tensor for spec in specs if isinstance(spec, StateSpec) for tensor in spec.tensors]
    needed = [tensor for tensor in states if not tensor.role.startswith("pending")]  # those serve only our kernel
    return kv / BLOCK_SIZE + 2 * sum(tensor.padded_bytes for tensor in needed)


def limits(checkpoint: Checkpoint, quantization: str | None, bandwidth: float, flops: float) -> dict[str, int]:
    (shard,) = describe_shards(checkpoint, Options.parse({"quantization": quantization}), "cuda")
    *body, head = shard.targets
    shapes = {target.name: target.shape for target in body if target.kind == "linear"}.values()
    looked_up = [target for target in body if target.kind == "embedding" and target.weights != head.weights]
    tables = sum(loader.specs()["angles"].nbytes for loader in shard.weights.values() if isinstance(loader, Angles))
    weight_bytes = shard.weight_bytes - tables - sum(2 * math.prod(target.shape) for target in looked_up)
    adapter_bytes = sum(2 * LORA_RANK * (outputs + inputs) + 4 * outputs for outputs, inputs in shapes)
    rates = {}
    for name in ("single", "chat", "bulk"):  # in these, attention is a small part of prefill
        workload = WORKLOADS[name]
        kv_bytes = workload.requests * cache_bytes(shard, workload.tokens_in + workload.tokens_out / 2)
        step_bytes = weight_bytes + min(workload.requests, ADAPTERS) * adapter_bytes + kv_bytes
        prefill = 2 * sum(map(math.prod, shapes)) * workload.requests * workload.tokens_in / flops
        decode = (workload.tokens_out - 1) * step_bytes / bandwidth
        rates[name] = round(workload.requests * workload.tokens_out / (prefill + decode))
    return rates


def main(model: str) -> None:
    checkpoint = Checkpoint.open(model, dummy=True)
    if checkpoint.config.num_experts:
        sys.exit(f"{model} is a mixture of experts, and these limits are those of dense models")
    bandwidth, bf16, fp8 = measure_card()
    card = {"terabytes_per_second": bandwidth, "bf16_teraflops": bf16, "fp8_teraflops": fp8}
    print(json.dumps({name: round(value / 1e12, 2) for name, value in card.items()}))
    for quantization, flops in ((None, bf16), ("fp8", fp8), ("w4a8", fp8)):  # int8 has FP8's peak rate
        print(json.dumps({"quantization": quantization} | limits(checkpoint, quantization, bandwidth, flops)))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
