"""Llama 1 to 3, SmolLM and their relatives."""

from tp_runtime.checkpoints.config import ModelConfig
from tp_runtime.models.layers.attention import Attention
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.models.layers.decoder import DecoderLayer, GatedMLP, causal_lm


def describe(builder: GraphBuilder, config: ModelConfig) -> None:
    layers = [
        DecoderLayer(
            Attention(config, layer, qkv_bias=config.attention_bias, o_bias=config.attention_bias),
            GatedMLP(config, bias=config.mlp_bias),
        )
        for layer in range(config.num_hidden_layers)
    ]
    causal_lm(builder, config, layers)
