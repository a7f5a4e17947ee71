"""Qwen3: an RMSNorm on each head of q and k."""

from collections.abc import Callable

from tp_runtime.checkpoints.config import ModelConfig
from tp_runtime.models.layers.attention import Attention
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.models.layers.decoder import DecoderLayer, GatedMLP, Module, causal_lm


def describe(builder: GraphBuilder, config: ModelConfig, mlp: Callable[[int], Module] | None = None) -> None:
    layers = [
        DecoderLayer(
            Attention(
                config,
                layer,
                qkv_bias=config.attention_bias,
                o_bias=config.attention_bias,
                qk_norm="head",
                sliding_window=config.window(layer),
            ),
            mlp(layer) if mlp else GatedMLP(config),
        )
        for layer in range(config.num_hidden_layers)
    ]
    causal_lm(builder, config, layers)
