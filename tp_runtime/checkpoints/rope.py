"""The frequencies of the rotary embedding, in float32 as transformers works them out."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tp_plugins.errors import ModelError


def _llama3(base: Tensor, settings: Mapping[str, Any]) -> Tensor:
    """Waves longer than the original context are slowed by `factor`, short ones are kept, and those between blend."""
    turns = settings["original_max_position_embeddings"] / (2 * math.pi / base)
    low, high = settings["low_freq_factor"], settings["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return (1 - kept) * base / settings["factor"] + kept * base


_TYPES: dict[str, Callable[[Tensor, Mapping[str, Any]], Tensor]] = {
    "default": lambda base, settings: base,
    "linear": lambda base, settings: base / settings["factor"],
    "llama3": _llama3,
}


def frequencies(config: Mapping[str, Any], head_dim: int) -> tuple[float, ...]:
    """Reads both `rope_parameters` and the older `rope_theta` with `rope_scaling`."""
    settings = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.get(key) is not None}
    settings |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    kind = settings.get("rope_type", settings.get("type", "default"))
    if kind not in _TYPES:
        raise ModelError(f"unknown RoPE type {kind!r}; supported are {', '.join(_TYPES)}")
    if settings.get("partial_rotary_factor", 1) != 1:
        raise ModelError("a partial_rotary_factor other than 1 is not supported")
    base = 1.0 / settings.get("rope_theta", 10000.0) ** (torch.arange(0, head_dim, 2).float() / head_dim)
    return tuple(_TYPES[kind](base, settings).tolist())
