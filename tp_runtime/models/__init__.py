"""The model families, by the `model_type` of the language model."""

from tp_runtime.models import (
    gemma3,
    gemma4,
    granite,
    llama,
    ministral3,
    mistral,
    olmo3,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    smollm3,
)

FAMILIES = {
    "gemma3_text": gemma3.describe,
    "gemma4_text": gemma4.describe,
    "gemma4_unified_text": gemma4.describe,
    "granite": granite.describe,
    "llama": llama.describe,
    "ministral": mistral.describe,
    "ministral3": ministral3.describe,
    "mistral": mistral.describe,
    "olmo3": olmo3.describe,
    "phi3": phi3.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
    "qwen3_5_text": qwen3_5.describe,
    "smollm3": smollm3.describe,
}
