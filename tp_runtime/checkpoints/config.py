"""A model's config.json and generation_config.json. Defaults and older spellings come from transformers' classes."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from tp_plugins.activation import Activation
from tp_plugins.errors import ModelError
from tp_plugins.tensors import name_of
from tp_runtime.checkpoints import architectures, rope
from tp_runtime.checkpoints.files import read_json
from tp_runtime.logger import log

DTYPES = ("bfloat16", "float16", "float32")
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
_ZERO_CENTERED_NORMS = ("gemma3_text", "qwen3_5_moe_text", "qwen3_5_text")
_WITH_EXPERTS = ("gpt_oss", "mixtral", "qwen3_5_moe_text", "qwen3_moe")

Size = Annotated[int, msgspec.Meta(ge=1)]


class HeadShape(msgspec.Struct, frozen=True):
    """What may differ between the attention layers of one model."""

    num_key_value_heads: Size
    head_dim: Annotated[int, msgspec.Meta(ge=2, le=512, multiple_of=2)]


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The language model's fields that the families share, under their Hugging Face names. The others are in `hf`."""

    hf: Any  # transformers' own configuration of the language model
    model_type: str
    multimodal: bool  # whether the checkpoint holds more than the language model
    vocab_size: Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]  # ids travel as float32
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    head_shapes: tuple[HeadShape, ...]  # of each layer
    max_position_embeddings: Size
    rms_norm_eps: float
    norm_offset: float  # an RMSNorm multiplies by this plus its weight
    activation: Activation
    tie_word_embeddings: bool  # `Checkpoint.open` clears it if the stored head differs from the embedding
    num_experts: Annotated[int, msgspec.Meta(ge=0, le=1024)] = 0  # in a layer
    fused_experts: bool = False  # `Checkpoint.open` sets it if the experts' gate and up are stored as one
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: int | None = None
    layer_types: tuple[str, ...] = ()
    quantization_config: dict[str, Any] | None = None
    transformers_weights: str | None = None  # the weights' file or index, if it has an unusual name
    dtype: str = ""  # `Checkpoint.open` takes a missing one from the weights
    eos_token_id: tuple[int, ...] = ()
    frequencies: dict[str, rope.Frequencies] = {}  # for `max_position_embeddings`, by layer type

    @classmethod
    def read(cls, folder: Path, overrides: Mapping[str, Any] | None = None) -> ModelConfig:
        path = folder / "config.json"
        raw, where = read_json(path, ModelError), f"{path} with hf_overrides" if overrides else path
        try:
            raw = architectures.with_overrides(raw, overrides or {})
            config = _convert(raw, architectures.parse(raw))
            config = config.for_length(config.context.default)
        except KeyError as error:
            raise ModelError(f"{where} lacks the fields that its RoPE type needs: {error}") from error
        except Exception as error:  # transformers' checks raise errors of many kinds
            raise ModelError(f"{where}: {' '.join(str(error).split()):.500}") from error
        if config.model_type == "llama" and 0 < (config.sliding_window or 0) < config.max_position_embeddings:
            log.warning(
                "%s has a sliding_window, which Llama's attention ignores. Past %d tokens, transformers' generate() "
                "will answer otherwise, since its cache does not", path, config.sliding_window,
            )  # fmt: skip
        eos = raw.get("eos_token_id")
        eos = architectures.text_fields(raw).get("eos_token_id") if eos is None else eos
        if (folder / "generation_config.json").exists():  # it replaces config.json's end tokens, even with none
            path = folder / "generation_config.json"
            eos = read_json(path, ModelError).get("eos_token_id")
        return replace(config, eos_token_id=_eos_token_ids(path, eos))

    @property
    def context(self) -> rope.Context:
        return rope.context(self.hf)

    def for_length(self, length: int) -> ModelConfig:
        """With this many positions, and the frequencies that transformers gives a sequence of that length."""
        return replace(self, max_position_embeddings=length, frequencies=rope.frequencies(self.hf, length))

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


def _convert(raw: Mapping[str, Any], whole: Any) -> ModelConfig:
    multimodal, given = raw["model_type"] in architectures.MULTIMODAL, architectures.text_fields(raw)
    text = whole.text_config if multimodal else whole
    varying = set(HeadShape.__struct_fields__) if text.model_type.startswith("gemma4") else set()
    layers = list(text.per_layer_config)
    skipping = {"skip" for layer in layers if getattr(layer, "skip", None)}
    if unknown := set(text.per_layer_attributes or ()) - varying | skipping:
        raise ModelError(f"per_layer_config is not supported for {min(unknown)} in {text.model_type}")
    dtype, files = whole.dtype or text.dtype, given | dict(raw)
    fields = {name: getattr(text, name, None) for name in ModelConfig.__struct_fields__} | {
        "hf": text,
        "multimodal": multimodal,
        "head_shapes": [_head_shape(layer) for layer in layers],
        "intermediate_size": getattr(text, "intermediate_size", None) or getattr(text, "moe_intermediate_size", None),
        "num_experts": _num_experts(text),
        "fused_experts": None,
        "norm_offset": float(text.model_type in _ZERO_CENTERED_NORMS),
        "activation": _activation(text),
        "tie_word_embeddings": bool(whole.tie_word_embeddings),
        "eos_token_id": None,  # generate() takes it from the files alone, never from the class's default
        "dtype": dtype and name_of(dtype),
        "quantization_config": files.get("quantization_config") or files.get("compression_config"),
        "transformers_weights": raw.get("transformers_weights"),
        "frequencies": None,
    }
    config = msgspec.convert({name: value for name, value in fields.items() if value is not None}, ModelConfig)
    _check_consistent(config)
    return config if hasattr(type(text), "layer_types") else replace(config, layer_types=())  # which it would ignore


def _head_shape(layer: Any) -> dict[str, Any]:
    head_dim = getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
    return {"num_key_value_heads": layer.num_key_value_heads, "head_dim": head_dim}


def _num_experts(text: Any) -> int:
    if getattr(text, "enable_moe_block", False) and not text.num_experts:
        raise ModelError("enable_moe_block=True asks for a mixture of experts, but num_experts is not set")
    return text.num_experts if text.model_type in _WITH_EXPERTS or getattr(text, "enable_moe_block", False) else 0


def _activation(text: Any) -> str:
    field = "hidden_activation" if hasattr(type(text), "hidden_activation") else "hidden_act"
    if (name := getattr(text, field)) not in _ACTIVATIONS:
        raise ModelError(f"{field}={name!r:.80} is not supported, only {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def _check_consistent(config: ModelConfig) -> None:
    if any(config.num_attention_heads % shape.num_key_value_heads for shape in config.head_shapes):
        raise ModelError("num_attention_heads is not a multiple of num_key_value_heads")
    if config.layer_types and len(config.layer_types) != config.num_hidden_layers:
        raise ModelError("layer_types does not have num_hidden_layers entries")
    other = "linear_attention" if config.model_type.startswith("qwen3_5") else "sliding_attention"
    if unknown := set(config.layer_types) - {"full_attention", other}:
        raise ModelError(f"layer_types has {min(unknown)!r}; supported are full_attention and {other}")
    if config.dtype and config.dtype not in DTYPES:
        raise ModelError(f"the dtype {config.dtype} is not bfloat16, float16 or float32")


def _eos_token_ids(path: Path, given: Any) -> tuple[int, ...]:
    ids = given if isinstance(given, list) else [given]
    try:
        return msgspec.convert([token for token in ids if token is not None], tuple[int, ...], strict=False)  # 2.0 is 2
    except msgspec.ValidationError:
        raise ModelError(f"{path}: eos_token_id is {given!r:.80}, where token ids were expected") from None
