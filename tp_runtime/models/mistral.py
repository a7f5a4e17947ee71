"""Mistral and Ministral: no biases, and a sliding window in every layer or in those that `layer_types` names."""

from tp_runtime.checkpoints.config import ModelConfig
from tp_runtime.models.layers.attention import Attention
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.models.layers.decoder import DecoderLayer, GatedMLP, causal_lm


def describe(builder: GraphBuilder, config: ModelConfig) -> None:
    layers = [
        DecoderLayer(
            Attention(config, layer, sliding_window=config.window(layer)),
            GatedMLP(config),
        )
        for layer in range(config.num_hidden_layers)
    ]
    causal_lm(builder, config, layers)
