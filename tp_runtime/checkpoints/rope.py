"""RoPE's inverse frequencies, in float32 as transformers works them out."""

from __future__ import annotations

from typing import Any

import torch

from tp_plugins.errors import ModelError

# These have one table for all lengths and leave the cosines and sines unscaled. Dynamic scaling starts only past
# max_position_embeddings, which no request reaches.
_ROPE_TYPES = ("default", "linear", "llama3", "dynamic")


def inverse_frequencies(config: Any, head_dim: int) -> tuple[float, ...]:
    """`config` is transformers' own, which has gathered every spelling into `rope_parameters`."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = config.rope_parameters
    if any(isinstance(value, dict) for value in parameters.values()):
        raise ModelError("rope_parameters for each layer type are not supported")
    if (rope_type := parameters["rope_type"]) not in _ROPE_TYPES:
        raise ModelError(f"unknown RoPE type {rope_type!r}; supported are {', '.join(_ROPE_TYPES)}")
    if parameters.get("partial_rotary_factor") not in (None, 1):
        raise ModelError("a partial_rotary_factor other than 1 is not supported")
    if not isinstance(theta := parameters["rope_theta"], int | float) or theta <= 0:
        raise ModelError(f"rope_theta is {theta!r:.40}, where a positive number was expected")
    if rope_type in ("default", "dynamic"):
        inv_freq = 1.0 / theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    else:
        inv_freq, _ = ROPE_INIT_FUNCTIONS[rope_type](config)
    if not inv_freq.isfinite().all():
        raise ModelError(f"the RoPE parameters {parameters} give frequencies that are not finite")
    return tuple(inv_freq.tolist())
