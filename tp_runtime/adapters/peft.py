"""Reads the metadata of a LoRA or DoRA adapter that PEFT saved."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tp_plugins.errors import AdapterError
from tp_workers.adapter_messages import ModuleSources
from tp_workers.network import Site
from tp_workers.sources import FileTensor

_KEY = re.compile(r"base_model\.model\.(.+)\.lora_(A|B|magnitude_vector)(\.weight)?")
_UNDERSTOOD = {
    "auto_mapping", "base_model_name_or_path", "exclude_modules", "inference_mode", "layers_pattern",
    "layers_to_transform", "lora_alpha", "lora_dropout", "megatron_core", "peft_type", "peft_version",
    "qalora_group_size", "r", "revision", "target_modules", "task_type", "use_dora", "use_rslora",
}  # fmt: skip
_OFF = {"bias": ("none",), "init_lora_weights": (True, "gaussian")}


def read_modules(
    folder: Path, config: Mapping[str, Any], tensors: Mapping[str, FileTensor], sites: Sequence[Site], max_rank: int
) -> dict[int, ModuleSources]:
    if config.get("peft_type") != "LORA":
        raise AdapterError(f"{folder}: the PEFT method {config.get('peft_type')} is not supported, only LORA")
    for name, value in config.items():
        if value and name not in _UNDERSTOOD and value not in _OFF.get(name, ()):
            raise AdapterError(f"{folder}: {name}={value!r} is not supported")
    rank, alpha = config.get("r", 8), config.get("lora_alpha", 8)
    if not isinstance(rank, int) or not 1 <= rank <= max_rank:
        raise AdapterError(f"{folder}: the rank is {rank}, and max_lora_rank is {max_rank}")
    numbers = {site.name: number for number, site in enumerate(sites) if site.kind == "linear"}
    found: dict[int, dict[str, FileTensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if not (match := _KEY.fullmatch(key)) or match[1] not in numbers:
            raise AdapterError(f"{folder}: the tensor {key} fits no linear module of this model")
        found[numbers[match[1]]][match[2]] = tensor
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    for number, parts in found.items():
        outputs, inputs = sites[number].shape
        expected = {"A": (rank, inputs), "B": (outputs, rank)}
        expected |= {"magnitude_vector": (outputs,)} if config.get("use_dora") else {}
        if (shapes := {part: tensor.shape for part, tensor in parts.items()}) != expected:
            raise AdapterError(f"{folder}: {sites[number].name} has shapes {shapes}, but this model needs {expected}")
    return {n: ModuleSources(p["A"], p["B"], scale, p.get("magnitude_vector")) for n, p in found.items()}
