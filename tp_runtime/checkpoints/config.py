"""A model's config.json and generation_config.json. Defaults and older spellings come from transformers' classes."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import msgspec

from tp_plugins.errors import ModelError
from tp_plugins.tensors import name_of
from tp_runtime.checkpoints.files import read_json
from tp_runtime.checkpoints.rope import inverse_frequencies
from tp_runtime.logger import log

MODEL_TYPES = ("llama", "mistral", "ministral", "qwen2", "qwen3")
DTYPES = ("bfloat16", "float16", "float32")
_MAX_LAYERS = 1024
# Fields that transformers obeys in every family: the values that change nothing, and what the others select.
_UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "hidden_act": (("silu", "swish"), "an activation other than SiLU"),
    "is_causal": ((True,), "bidirectional attention"),
    "per_layer_config": ((None, {}), "other settings for some layers"),
    "attention_chunk_size": ((None,), "chunked attention"),
    "kv_sharing_modes": ((None,), "a KV cache that layers share"),
    "configuration_files": ((None, []), "a configuration for each version of transformers"),
}
# The forward pass reads none of these, so transformers' checks of them must not keep a model from opening.
_UNREAD = {
    "attention_dropout", "bos_token_id", "eos_token_id", "id2label", "initializer_range", "label2id", "num_labels",
    "pad_token_id", "pretraining_tp", "problem_type", "use_cache",
}  # fmt: skip

Size = Annotated[int, msgspec.Meta(ge=1)]


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The fields that decide the result, under their Hugging Face names. Not every family has those with defaults."""

    model_type: str
    vocab_size: Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]  # ids travel as float32
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Annotated[int, msgspec.Meta(ge=2, le=256, multiple_of=2)]
    max_position_embeddings: Size
    rms_norm_eps: float
    tie_word_embeddings: bool  # `Checkpoint.open` clears it if the stored head differs from the embedding
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: int | None = None
    layer_types: tuple[str, ...] = ()
    quantization_config: dict[str, Any] | None = None
    transformers_weights: str | None = None  # the weights' file or index, if it has an unusual name
    dtype: str = ""  # `Checkpoint.open` takes a missing one from the weights
    eos_token_id: tuple[int, ...] = ()
    inv_freq: tuple[float, ...] = ()  # RoPE's

    @classmethod
    def read(cls, folder: Path) -> ModelConfig:
        path = folder / "config.json"
        raw = read_json(path, ModelError)
        try:
            _check_supported(raw)
            config = _parse(raw)
            _check_consistent(config)
        except KeyError as error:
            raise ModelError(f"{path} lacks the fields that its RoPE type needs: {error}") from error
        except Exception as error:  # transformers' checks raise errors of many kinds
            raise ModelError(f"{path}: {' '.join(str(error).split()):.500}") from error
        if config.model_type == "llama" and 0 < (config.sliding_window or 0) < config.max_position_embeddings:
            log.warning(
                "%s has a sliding_window, which Llama's attention ignores. Past %d tokens, transformers' generate() "
                "will answer otherwise, since its cache does not", path, config.sliding_window,
            )  # fmt: skip
        if (folder / "generation_config.json").exists():  # it replaces config.json's end tokens, even with none
            path = folder / "generation_config.json"
            raw = read_json(path, ModelError)
        return msgspec.structs.replace(config, eos_token_id=_eos_token_ids(path, raw.get("eos_token_id")))

    def window(self, layer: int) -> int:
        """How many tokens a layer attends to, in a family that has sliding windows. 0 means all."""
        sliding = (
            self.layer_types[layer] == "sliding_attention" if self.layer_types else self.sliding_window is not None
        )
        if not sliding:
            return 0
        if self.sliding_window is None or self.sliding_window < 1:
            raise ModelError(
                f"layer {layer} has sliding attention, but config.json's sliding_window is not a positive number, "
                "or use_sliding_window turns it off"
            )
        return self.sliding_window


def _check_supported(raw: dict[str, Any]) -> None:
    family, classes = raw.get("model_type"), raw.get("architectures") or []
    if family not in MODEL_TYPES:
        raise ModelError(f"unknown architecture {family!r} {classes}; supported are {', '.join(MODEL_TYPES)}")
    # A bare decoder ("LlamaModel") is a whole language model if its head is tied.
    names, stem = str(classes).lower().replace("ministral", "mistral"), family.replace("ministral", "mistral")
    if classes and f"{stem}forcausallm" not in names and f"'{stem}model'" not in names:
        raise ModelError(f"unknown architecture {classes}; only the causal language model of {family} runs")
    for name, (harmless, meaning) in _UNSUPPORTED.items():
        if name in raw and raw[name] not in harmless:
            raise ModelError(f"{name}={raw[name]!r:.80} is not supported: it selects {meaning}")
    if isinstance(layers := raw.get("num_hidden_layers"), int) and layers > _MAX_LAYERS:
        raise ModelError(f"num_hidden_layers is {layers}, and at most {_MAX_LAYERS} are supported")


def _parse(raw: dict[str, Any]) -> ModelConfig:
    from transformers import AutoConfig  # takes seconds, which `--help` should not

    given = {name: value for name, value in raw.items() if name not in _UNREAD}
    if given["model_type"] == "mistral" and "layer_types" in given:
        given["model_type"] = "ministral"  # as AutoConfig.from_pretrained does, which cannot read a file with a BOM
    parsed = AutoConfig.for_model(**given)
    fields = {name: getattr(parsed, name, None) for name in ModelConfig.__struct_fields__} | {
        "head_dim": getattr(parsed, "head_dim", None) or parsed.hidden_size // parsed.num_attention_heads,
        "eos_token_id": None,  # generate() takes it from the files alone, never from the class's default
        "dtype": parsed.dtype and name_of(parsed.dtype),
        "quantization_config": raw.get("quantization_config") or raw.get("compression_config"),
    }
    config = msgspec.convert({name: value for name, value in fields.items() if value is not None}, ModelConfig)
    return msgspec.structs.replace(config, inv_freq=inverse_frequencies(parsed, config.head_dim))


def _check_consistent(config: ModelConfig) -> None:
    if config.num_attention_heads % config.num_key_value_heads:
        raise ModelError("num_attention_heads is not a multiple of num_key_value_heads")
    if config.layer_types and len(config.layer_types) != config.num_hidden_layers:
        raise ModelError("layer_types does not have num_hidden_layers entries")
    if unknown := set(config.layer_types) - {"full_attention", "sliding_attention"}:
        raise ModelError(f"layer_types has {min(unknown)!r}; supported are full_attention and sliding_attention")
    if config.dtype and config.dtype not in DTYPES:
        raise ModelError(f"the dtype {config.dtype} is not bfloat16, float16 or float32")


def _eos_token_ids(path: Path, given: Any) -> tuple[int, ...]:
    ids = given if isinstance(given, list) else [given]
    try:
        return msgspec.convert([token for token in ids if token is not None], tuple[int, ...], strict=False)  # 2.0 is 2
    except msgspec.ValidationError:
        raise ModelError(f"{path}: eos_token_id is {given!r:.80}, where token ids were expected") from None
