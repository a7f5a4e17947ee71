"""Mistral: no biases, and a sliding window in every layer."""

from tp_runtime.checkpoints.config import ModelConfig
from tp_runtime.models.layers.attention import Attention
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.models.layers.decoder import GatedMlp, decoder


def describe(builder: GraphBuilder, config: ModelConfig) -> None:
    attention = Attention(config, window=config.sliding_window or 0)
    decoder(builder, config, [attention] * config.num_hidden_layers, GatedMlp(config))
