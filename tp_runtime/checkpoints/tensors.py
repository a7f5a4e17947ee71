"""Which stored tensor is which parameter of the model, by the rules of transformers' `from_pretrained`."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from msgspec.structs import replace

from tp_plugins.errors import ModelError
from tp_plugins.tensors import bytes_of, dtype_of
from tp_runtime.checkpoints.names import canonical
from tp_workers.weights.sources import Files, FileTensor, InlineTensor, Range, Source

EMBEDDING, LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"
_COMPARED_VALUES = 1 << 19  # at a time, so that both chunks stay in the CPU's cache
_FUSED_EXPERTS = re.compile(
    r"(model\.layers\..+\.experts)\.(gate_up_proj|down_proj)(|_bias|_blocks|_scales|_scale|_scale_inv)"
)


def with_model_names(folder: Path, stored: Mapping[str, Source]) -> dict[str, Source]:
    keys: dict[str, str] = {}
    for key in stored:
        name = canonical(key)
        if keys.setdefault(name, key) != key:
            raise ModelError(f"{folder} has both {keys[name]} and {key}, which are one parameter")
    return {name: stored[key] for name, key in keys.items()}


def split_fused_experts(tensors: dict[str, Source], num_experts: int) -> bool:
    """Add each expert's part of a fused tensor, named as if the expert were a module. Returns whether there was one."""
    matches = [match for name in tensors if (match := _FUSED_EXPERTS.fullmatch(name))]
    for match in matches:
        (layer, projection, suffix), whole = match.groups(), tensors[match.string]
        if whole.shape[:1] != (num_experts,):
            raise ModelError(f"{match.string} has shape {whole.shape}, but config.json has {num_experts} experts")
        part = suffix[1:] if suffix in ("_bias", "_blocks", "_scales") else f"weight{suffix}"
        for expert in range(num_experts):
            tensors[f"{layer}.{expert}.{projection}.{part}"] = _row(whole, expert)
    return bool(matches)


def _row(whole: Source, index: int) -> Source:
    shape = whole.shape[1:]
    size = math.prod(shape) * dtype_of(whole.dtype).itemsize
    if isinstance(whole, FileTensor):
        return replace(whole, shape=shape, offset=whole.offset + index * size)
    assert isinstance(whole, InlineTensor)
    return replace(whole, shape=shape, data=whole.data[index * size : (index + 1) * size])


def tie_weights(tensors: dict[str, Source]) -> bool:
    """For a model that declares a tied head, whether it is: either tensor may stand for both, unless they differ."""
    if EMBEDDING not in tensors and LM_HEAD in tensors:
        tensors[EMBEDDING] = tensors.pop(LM_HEAD)
    return LM_HEAD not in tensors or equal_values(tensors[EMBEDDING], tensors[LM_HEAD], torch.float32)


def equal_values(first: Source, second: Source, dtype: torch.dtype) -> bool:
    """Whether two tensors are equal once converted to `dtype`. Reading stops at the first difference."""
    if first == second:  # torch.save stores shared memory once
        return True
    if first.shape != second.shape or not first.shape:
        return False
    rows, step = first.shape[0], max(1, _COMPARED_VALUES // max(1, math.prod(first.shape[1:])))
    for start in range(0, rows, step):
        part = Range(start, min(start + step, rows))
        (left,), (right,) = (source.chunks(part, Files(), torch.device("cpu")) for source in (first, second))
        # Comparing bits is several times faster than comparing 16-bit floats.
        same_bits = left.dtype == right.dtype and bytes(bytes_of(left)) == bytes(bytes_of(right))
        if not same_bits and not torch.equal(left.to(dtype), right.to(dtype)):
            return False
    return True
