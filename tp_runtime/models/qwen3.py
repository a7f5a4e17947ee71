"""Qwen3: a norm on each head of q and k."""

from tp_runtime.checkpoints.config import ModelConfig
from tp_runtime.models.layers.attention import Attention
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.models.layers.decoder import GatedMlp, decoder
from tp_runtime.models.qwen2 import windows


def describe(builder: GraphBuilder, config: ModelConfig) -> None:
    bias = config.attention_bias
    attentions = [Attention(config, bias, bias, head_norms=True, window=window) for window in windows(config)]
    decoder(builder, config, attentions, GatedMlp(config))
