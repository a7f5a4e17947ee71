"""The model families, by the `model_type` of the language model."""

from collections.abc import Callable

from tp_runtime.checkpoints.config import ModelConfig
from tp_runtime.models import (
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    llama,
    ministral3,
    mistral,
    mixtral,
    olmo3,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    smollm3,
)
from tp_runtime.models.layers.builder import GraphBuilder

FAMILIES: dict[str, Callable[[GraphBuilder, ModelConfig], None]] = {
    "gemma3_text": gemma3.describe,
    "gemma4_text": gemma4.describe,
    "gemma4_unified_text": gemma4.describe,
    "gpt_oss": gpt_oss.describe,
    "granite": granite.describe,
    "llama": llama.describe,
    "ministral": mistral.describe,
    "ministral3": ministral3.describe,
    "mistral": mistral.describe,
    "mixtral": mixtral.describe,
    "olmo3": olmo3.describe,
    "phi3": phi3.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
    "qwen3_5_moe_text": qwen3_5_moe.describe,
    "qwen3_5_text": qwen3_5.describe,
    "qwen3_moe": qwen3_moe.describe,
    "smollm3": smollm3.describe,
}
