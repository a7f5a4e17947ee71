"""Which config.json files are accepted, and how transformers' classes read them."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from tp_plugins.errors import ModelError

MODEL_TYPES = (
    "gemma3_text", "gemma4_text", "gemma4_unified_text", "gpt_oss", "granite", "llama", "ministral", "ministral3",
    "mistral", "mixtral", "olmo3", "phi3", "qwen2", "qwen3", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_moe", "smollm3",
)  # fmt: skip
# Of these, only the language model runs. Each has the types that its `text_config` may have, the default first.
MULTIMODAL = {
    "gemma3": ("gemma3_text",),
    "gemma4": ("gemma4_text",),
    "gemma4_unified": ("gemma4_unified_text",),
    "llava": ("llama", "mistral", "phi3", "qwen2", "qwen3"),
    "mistral3": ("mistral", "ministral", "ministral3"),
    "qwen3_5": ("qwen3_5_text",),
    "qwen3_5_moe": ("qwen3_5_moe_text",),
}
_MAX_LAYERS = 1024
# For each field, the values that change nothing, and what the others select.
_UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "is_causal": ((True,), "bidirectional attention"),
    "use_bidirectional_attention": ((None, False, "vision"), "bidirectional attention"),
    "attention_chunk_size": ((None,), "chunked attention"),
    "kv_sharing_modes": ((None,), "a KV cache that layers share"),
    "configuration_files": ((None, []), "a configuration for each version of transformers"),
}
# The forward pass reads none of these, so transformers' checks of them must not keep a model from opening.
_UNREAD = {
    "attention_dropout", "audio_config", "id2label", "initializer_range", "label2id", "num_labels", "pretraining_tp",
    "problem_type", "use_cache", "vision_config",
}  # fmt: skip
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")  # likewise
_OF_WHOLE_MODEL = {"architectures", "dtype", "model_type", "quantization_config", "tie_word_embeddings", "torch_dtype"}
_ROPE_SPELLINGS = ("rope_scaling", "rope_parameters")  # transformers takes the first that is set


def text_fields(raw: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's part of config.json."""
    if (outer := str(raw.get("model_type"))) not in MULTIMODAL:
        return dict(raw)
    if not isinstance(text := raw.get("text_config") or {}, dict):
        raise ModelError("text_config must be a JSON object")
    return {"model_type": MULTIMODAL[outer][0]} | text


def with_overrides(raw: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`overrides` replace fields. A multimodal model's `text_config` is merged, and gets those of a language model."""
    raw, overrides = copy.deepcopy(dict(raw)), copy.deepcopy(dict(overrides))
    if overrides and str(overrides.get("model_type", raw.get("model_type"))) in MULTIMODAL:
        if not isinstance(inner := overrides.pop("text_config", {}), dict):
            raise ModelError("text_config in hf_overrides must be a dict")
        inner = {name: value for name, value in overrides.items() if name not in _OF_WHOLE_MODEL} | inner
        outer = {name: value for name, value in overrides.items() if name in _OF_WHOLE_MODEL or name in raw}
        return raw | outer | {"text_config": with_overrides(raw.get("text_config") or {}, inner)}
    if any(name.startswith(("rope_", "partial_rotary")) for name in overrides):
        _make_room_for_rope(raw, replaced=not overrides.keys().isdisjoint(_ROPE_SPELLINGS))
    return raw | overrides


def _make_room_for_rope(raw: dict[str, Any], replaced: bool) -> None:
    """The file may spell RoPE's settings otherwise than an override, which must neither lose nor drop `rope_theta`."""
    rope = raw.get("rope_scaling") or raw.get("rope_parameters")
    if isinstance(rope, dict) and not any(isinstance(value, dict) for value in rope.values()):
        raw |= {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
        for name in _ROPE_SPELLINGS if replaced else ():
            raw.pop(name, None)


def parse(raw: Mapping[str, Any]) -> Any:
    """transformers' configuration of the whole model."""
    from transformers import AutoConfig  # takes seconds, which `--help` should not

    _check_supported(raw)
    given = _read_fields(raw)
    if raw["model_type"] in MULTIMODAL:
        given["text_config"] = _read_fields(text_fields(raw))
    elif given["model_type"] == "mistral" and "layer_types" in given:
        given["model_type"] = "ministral"  # as AutoConfig.from_pretrained does, which cannot read a file with a BOM
    return AutoConfig.for_model(**given)


def _read_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    read = {name: value for name, value in fields.items() if name not in _UNREAD}
    return copy.deepcopy(read) | dict.fromkeys(_TOKEN_IDS)  # not their defaults, which may lie past the vocabulary


def _check_supported(raw: Mapping[str, Any]) -> None:
    family, classes, text = str(raw.get("model_type")), raw.get("architectures") or [], text_fields(raw)
    if family not in (known := sorted((*MODEL_TYPES, *MULTIMODAL))):
        raise ModelError(f"unknown architecture {raw.get('model_type')!r} {classes}; supported are {', '.join(known)}")
    if family in MULTIMODAL and text["model_type"] not in (inner := MULTIMODAL[family]):
        raise ModelError(f"text_config is a {text['model_type']!r}; in {family}, supported are {', '.join(inner)}")
    # A bare decoder ("LlamaModel") is a whole language model if its head is tied.
    names, stem = _plain(str(classes)), _plain(family.removesuffix("_text"))
    endings = ("forcausallm", "forconditionalgeneration", "model'", "textmodel'")
    if classes and not any(f"{stem}{ending}" in names for ending in endings):
        raise ModelError(f"unknown architecture {classes}; only the causal language model of {family} runs")
    for name, (harmless, meaning) in _UNSUPPORTED.items():
        if name in text and text[name] not in harmless:
            raise ModelError(f"{name}={text[name]!r:.80} is not supported: it selects {meaning}")
    if text.get("enable_moe_block") and text["model_type"] != "gemma4_text":
        raise ModelError(f"enable_moe_block=True is not supported: {text['model_type']} has no mixture of experts")
    if isinstance(layers := text.get("num_hidden_layers"), int) and layers > _MAX_LAYERS:
        raise ModelError(f"num_hidden_layers is {layers}, and at most {_MAX_LAYERS} are supported")


def _plain(name: str) -> str:
    return name.lower().replace("_", "").replace("ministral", "mistral")
