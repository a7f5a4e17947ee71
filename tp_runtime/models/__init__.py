"""The model families, by `model_type`."""

from tp_runtime.models import llama, mistral, qwen2, qwen3

FAMILIES = {
    "llama": llama.describe,
    "mistral": mistral.describe,
    "ministral": mistral.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
}
