"""Phi-3, Phi-3.5 and Phi-4: fused qkv_proj and gate_up_proj."""

from tp_runtime.checkpoints.config import ModelConfig
from tp_runtime.models.layers.attention import Attention
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.models.layers.decoder import DecoderLayer, GatedMLP, causal_lm


def describe(builder: GraphBuilder, config: ModelConfig) -> None:
    layers = [
        DecoderLayer(
            Attention(config, layer, fused_qkv=True, sliding_window=config.window(layer)),
            GatedMLP(config, fused_gate_up=True),
        )
        for layer in range(config.num_hidden_layers)
    ]
    causal_lm(builder, config, layers)
