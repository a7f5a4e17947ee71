"""Qwen2 and Qwen2.5: biases on q, k and v."""

from tp_runtime.checkpoints.config import ModelConfig
from tp_runtime.models.layers.attention import Attention
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.models.layers.decoder import GatedMlp, decoder


def describe(builder: GraphBuilder, config: ModelConfig) -> None:
    attentions = [Attention(config, qkv_bias=True, window=window) for window in windows(config)]
    decoder(builder, config, attentions, GatedMlp(config))


def windows(config: ModelConfig) -> list[int]:
    """The sliding window of each layer, or 0."""
    window = (config.sliding_window or 0) if config.use_sliding_window else 0
    if config.layer_types:
        return [window if kind == "sliding_attention" else 0 for kind in config.layer_types]
    return [window if layer >= config.max_window_layers else 0 for layer in range(config.num_hidden_layers)]
