"""Random adapters for benchmarks."""

from __future__ import annotations

import json
import math
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from tp_runtime.frontend.llm import LLM
from tp_workers.ir.graph import AdapterTarget

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def write_random_adapter(
    folder: Path,
    targets: Sequence[AdapterTarget],
    seed: int,
    rank: int,
    dora: bool,
    modules: Sequence[str] | None = None,
) -> None:
    """An adapter in PEFT's format, of realistic size for weights with a deviation of 0.02.

    By default it adapts every linear module but the head, as PEFT's "all-linear" does, and every expert.
    """
    random = np.random.default_rng(seed)
    linear = (target for target in targets[:-1] if target.kind in ("linear", "experts"))
    modules = modules or sorted({target.name.rpartition(".")[2] for target in linear})
    targets = list({target.name: target for target in targets if target.name.rpartition(".")[2] in modules}.values())
    longest = rank * max(max(target.shape) for target in targets)
    noise = torch.from_numpy(random.standard_normal(2 * longest, np.float32) * 0.01).bfloat16()

    def draw(*shape: int) -> torch.Tensor:
        return noise[random.integers(longest) :][: math.prod(shape)].view(shape).clone()

    tensors = {}
    for target in targets:
        (outputs, inputs), (parent, _, last) = target.shape, target.name.rpartition(".")
        for name in [f"{parent}.{expert}.{last}" for expert in range(target.experts)] or [target.name]:
            prefix = f"base_model.model.{name}.lora"
            tensors[f"{prefix}_A.weight"], tensors[f"{prefix}_B.weight"] = draw(rank, inputs), draw(outputs, rank)
            if dora:
                tensors[f"{prefix}_magnitude_vector"] = (1 + draw(outputs)) * 0.02 * inputs**0.5
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "use_dora": dora, "target_modules": list(modules)}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors")


def load_random_adapters(llm: LLM, count: int, rank: int, dora: bool) -> list[str]:
    names = [f"{'dora' if dora else 'lora'}-{rank}-{index}" for index in range(count)]
    targets = llm._engine.executor_config.ranks[0].shard.targets

    def load(seed: int, name: str) -> None:
        with tempfile.TemporaryDirectory(prefix="tp-runtime-") as folder:
            write_random_adapter(Path(folder), targets, seed, rank, dora)
            llm.load_adapter(name, folder)

    # With experts there are so many small tensors that threads would only fight over the GIL.
    with ThreadPoolExecutor(1 if any(target.experts for target in targets) else 8) as pool:
        list(pool.map(load, range(count), names))
    return names
