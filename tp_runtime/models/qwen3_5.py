"""Qwen3.5: most layers are Gated DeltaNet, and the others attention with a gated output."""

from tp_runtime.checkpoints.config import ModelConfig
from tp_runtime.models.layers.attention import Attention
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.models.layers.decoder import DecoderLayer, GatedMLP, Module, causal_lm
from tp_runtime.models.layers.gated_delta import LinearAttention


def describe(builder: GraphBuilder, config: ModelConfig, mlp: Module | None = None) -> None:
    def decoder_layer(layer: int) -> DecoderLayer:
        if config.layer_types[layer] == "linear_attention":
            return DecoderLayer(LinearAttention(config), mlp or GatedMLP(config), mixer_name="linear_attn")
        bias = config.attention_bias
        attention = Attention(config, layer, qkv_bias=bias, o_bias=bias, qk_norm="head", output_gate=True)
        return DecoderLayer(attention, mlp or GatedMLP(config))

    causal_lm(builder, config, [decoder_layer(layer) for layer in range(config.num_hidden_layers)])
