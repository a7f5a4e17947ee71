"""Llama 1 to 3, SmolLM and their relatives."""

from tp_runtime.checkpoints.config import ModelConfig
from tp_runtime.models.layers.attention import Attention
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.models.layers.decoder import GatedMlp, decoder


def describe(builder: GraphBuilder, config: ModelConfig) -> None:
    attention = Attention(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias)
    decoder(builder, config, [attention] * config.num_hidden_layers, GatedMlp(config, bias=config.mlp_bias))
