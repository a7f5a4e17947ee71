"""A model's config.json."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import msgspec

from tp_plugins.errors import ModelError
from tp_runtime.checkpoints.files import read_json
from tp_runtime.checkpoints.rope import frequencies

Size = Annotated[int, msgspec.Meta(ge=1)]

# Where transformers' default for a missing field depends on the family.
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The fields that decide the result, under their Hugging Face names."""

    model_type: str
    vocab_size: Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]  # ids travel as float32
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=1024)]
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Annotated[int, msgspec.Meta(ge=2, le=256, multiple_of=2)]
    max_position_embeddings: Size
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: int | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: tuple[str, ...] | None = None
    quantization_config: dict[str, Any] | None = None
    dtype: str
    eos_token_id: tuple[int, ...]
    rope_frequencies: tuple[float, ...] = ()

    @classmethod
    def read(cls, folder: Path) -> ModelConfig:
        path = folder / "config.json"
        if not path.exists() and (folder / "adapter_config.json").exists():
            raise ModelError(f"{folder} is an adapter; start its base model and pass this folder to load_adapter")
        raw = read_json(path, ModelError)
        _check_architecture(path, raw)
        raw = _DEFAULTS[raw["model_type"]] | raw
        generation = folder / "generation_config.json"
        ends = [raw.get("eos_token_id"), generation.exists() and read_json(generation, ModelError).get("eos_token_id")]
        try:
            derived = {
                "num_key_value_heads": raw.get("num_key_value_heads") or raw["num_attention_heads"],
                "head_dim": raw.get("head_dim") or raw["hidden_size"] // raw["num_attention_heads"],
                "dtype": raw.get("dtype") or raw.get("torch_dtype") or "float32",
                "quantization_config": raw.get("quantization_config") or raw.get("compression_config"),
                "eos_token_id": [
                    i for end in ends for i in (end if isinstance(end, list) else [end]) if type(i) is int
                ],
            }
            config = msgspec.convert(raw | derived, cls)
            config = msgspec.structs.replace(config, rope_frequencies=frequencies(raw, config.head_dim))
        except KeyError as error:
            raise ModelError(f"{path} lacks the field {error}") from error
        except (msgspec.ValidationError, TypeError, ZeroDivisionError, ModelError) as error:
            raise ModelError(f"{path}: {error}") from error
        if config.num_attention_heads % config.num_key_value_heads:
            raise ModelError(f"{path}: num_attention_heads is not a multiple of num_key_value_heads")
        if config.layer_types and len(config.layer_types) != config.num_hidden_layers:
            raise ModelError(f"{path}: layer_types does not have num_hidden_layers entries")
        if config.dtype not in ("bfloat16", "float16", "float32"):
            raise ModelError(f"{path}: the dtype {config.dtype} is not bfloat16, float16 or float32")
        return config


def _check_architecture(path: Path, raw: dict[str, Any]) -> None:
    family, classes = raw.get("model_type"), raw.get("architectures") or []
    if not isinstance(family, str) or family not in _DEFAULTS:
        raise ModelError(f"{path}: unknown architecture {family!r} {classes}; supported are {', '.join(_DEFAULTS)}")
    if classes and f"{family}forcausallm" not in str(classes).lower():
        raise ModelError(f"{path}: unknown architecture {classes}; only the causal language model of {family} runs")
    if raw.get("hidden_act", "silu") not in ("silu", "swish"):
        raise ModelError(f"{path}: the activation {raw['hidden_act']!r} is not supported, only silu")
