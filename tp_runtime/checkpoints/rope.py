"""RoPE's frequencies, in float32 from transformers' own functions, and the context length that they serve."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tp_plugins.errors import ModelError

ALL_LAYERS = ""  # in place of a layer type
# In transformers, only these can leave a part of each head unrotated.
_PARTIAL = ("phi3", "qwen3_5_moe_text", "qwen3_5_text")


class Frequencies(NamedTuple):
    inv_freq: tuple[float, ...]  # one for each rotated pair
    attention_factor: float  # multiplies the cosines and sines


class Context(NamedTuple):
    """`default` is the longest at which transformers' frequencies do not depend on a sequence's length."""

    default: int
    longest: int


def frequencies(config: Any, length: int) -> dict[str, Frequencies]:
    """For each layer type, what transformers uses for a sequence of this length. `config` is transformers' own."""
    return {name: _frequencies(config, name, parameters, length) for name, parameters in _by_layer_type(config).items()}


def context(config: Any) -> Context:
    """A model may scale only its global layers, since the sliding ones never see a longer distance."""
    positions = config.max_position_embeddings
    by_type = _by_layer_type(config)
    parameters = by_type.get("full_attention") or next(iter(by_type.values()))
    factor, original = parameters.get("factor") or 1, parameters.get("original_max_position_embeddings", positions)
    extended = max(positions, int(original * factor))
    match parameters["rope_type"]:
        case "yarn":
            return Context(extended, extended)
        case "longrope":
            return Context(min(positions, original), extended)
        case "linear" | "dynamic" | "proportional":
            return Context(positions, max(positions, int(positions * factor)))
    return Context(positions, positions)


def _by_layer_type(config: Any) -> dict[str, dict[str, Any]]:
    """transformers has gathered every spelling into `rope_parameters`."""
    parameters = config.rope_parameters
    if not any(isinstance(value, dict) for value in parameters.values()):
        return {ALL_LAYERS: parameters}
    if not config.model_type.startswith(("gemma", "olmo")):
        raise ModelError(f"{config.model_type} does not take rope_parameters for each layer type")
    return {layer_type: parameters[layer_type] for layer_type in config.layer_types}


def _frequencies(config: Any, layer_type: str, parameters: dict[str, Any], length: int) -> Frequencies:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    if (rope_type := parameters["rope_type"]) not in (known := ("default", *ROPE_INIT_FUNCTIONS)):
        raise ModelError(f"unknown RoPE type {rope_type!r}; supported are {', '.join(known)}")
    if not isinstance(theta := parameters["rope_theta"], int | float) or theta <= 0:
        raise ModelError(f"rope_theta is {theta!r:.40}, where a positive number was expected")
    layer = config.per_layer_config[layer_type] if layer_type else config
    head_dim = getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
    share = parameters.get("partial_rotary_factor") or 1
    if share != 1 and rope_type != "proportional" and config.model_type not in _PARTIAL:
        raise ModelError(f"{config.model_type} does not take a partial_rotary_factor other than 1")
    if rope_type == "default":
        rotary_dim = int(head_dim * share)
        inv_freq, factor = 1.0 / theta ** (torch.arange(0, rotary_dim, 2).float() / rotary_dim), 1.0
    else:
        inv_freq, factor = ROPE_INIT_FUNCTIONS[rope_type](layer, seq_len=length, layer_type=layer_type or None)
    if not 0 < 2 * len(inv_freq) <= head_dim:
        raise ModelError(f"a partial_rotary_factor of {share} does not fit a head_dim of {head_dim}")
    if not (inv_freq * factor).isfinite().all():
        raise ModelError(f"the RoPE parameters {parameters} give frequencies that are not finite")
    return Frequencies(tuple(inv_freq.tolist()), float(factor))
