"""Tensors in an adapter's file that change nothing: those of parts that do not run, and the model's own weights."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from tp_plugins.errors import AdapterError, ModelError
from tp_runtime.adapters.peft import BaseModel
from tp_runtime.adapters.settings import WRAPPER, ModuleMatcher, Settings
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.checkpoints.formats.base import FLOATS
from tp_runtime.checkpoints.names import canonical, other_part
from tp_runtime.checkpoints.tensors import EMBEDDING, LM_HEAD, equal_values
from tp_workers.weights.sources import InlineTensor, Source

_KEY = re.compile(r"(?:base_model\.model\.)?(?P<module>.+?)(?:\.base_layer)?\.(?P<parameter>\w+)")
_KV_MODULE = re.compile(r"(?P<attention>model\.layers\.\d+\.self_attn)\.(?:k_proj|k_norm|v_proj)(?=\.)")


def unused_keys(keys: Collection[str], model: BaseModel) -> dict[str, str]:
    """The keys that no text depends on, each with the part of the model that it belongs to.

    Those are a multimodal model's other parts, and the k and v that Gemma 4's shared-KV layers have in some libraries.
    """
    modules, unused = {target.name for target in model.targets}, {}
    with_q_norm = (name.removesuffix(".q_norm") for name in modules if name.endswith(".q_norm"))
    shared_kv = {attention for attention in with_q_norm if f"{attention}.k_norm" not in modules}
    for key in keys:
        name = canonical(key.removeprefix(WRAPPER))
        if part := other_part(name):
            unused[key] = part
        elif (match := _KV_MODULE.match(name)) and match["attention"] in shared_kv:
            unused[key] = "k and v of shared-KV layers"
    if unused and len(unused) == len(keys):
        raise AdapterError(f"it changes only {', '.join(sorted(set(unused.values())))}, and nothing that text reads")
    return unused


def frozen_keys(
    tensors: Mapping[str, Source | Tensor], settings: Settings, checkpoint: Checkpoint, dtype: torch.dtype
) -> set[str]:
    """The keys of decoder tensors that equal the checkpoint's in `dtype`, as a consolidated state dict has them.

    An ordinary adapter costs no reading.
    """
    matches = (match for key in tensors if ".lora_" not in key and len(key) <= 512 and (match := _KEY.fullmatch(key)))
    names = {match.string: canonical(f"{match['module']}.{match['parameter']}") for match in matches}
    if not any(name.endswith("_proj.weight") for name in names.values()):
        return set()
    matcher = ModuleMatcher(settings, tensors)
    return {
        key
        for key, name in names.items()
        if name not in (EMBEDDING, LM_HEAD)  # an adapter's vocabulary is read from their shapes
        and not matcher.saved_whole(name.rpartition(".")[0])
        and equals_model(tensors[key], name, checkpoint, dtype)
    }


def equals_model(saved: Source | Tensor, name: str, checkpoint: Checkpoint, dtype: torch.dtype) -> bool:
    """Whether an adapter's tensor equals the model's parameter `name`, in the dtype that the ranks hold."""
    source = InlineTensor.of(saved) if isinstance(saved, Tensor) else saved
    try:
        return source.dtype in FLOATS and equal_values(source, checkpoint.source(name, source.shape), dtype)
    except ModelError:  # the model's has another shape, is quantised, or has gone since it loaded
        return False
