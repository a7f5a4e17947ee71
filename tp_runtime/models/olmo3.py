"""OLMo 3: norms after each module and none before, and norms of q and k that span all heads."""

from dataclasses import dataclass

from tp_runtime.checkpoints.config import ModelConfig
from tp_runtime.models.layers.attention import Attention
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.models.layers.decoder import GatedMLP, Module, causal_lm
from tp_runtime.models.layers.norm import ResidualStream


@dataclass(frozen=True)
class OlmoLayer:
    self_attn: Module
    mlp: Module

    def __call__(self, builder: GraphBuilder, name: str, hidden: ResidualStream) -> None:
        hidden.add(self.self_attn(builder, f"{name}.self_attn", hidden.read()), f"{name}.post_attention_layernorm")
        hidden.add(self.mlp(builder, f"{name}.mlp", hidden.read()), f"{name}.post_feedforward_layernorm")


def describe(builder: GraphBuilder, config: ModelConfig) -> None:
    bias = config.attention_bias
    layers = [
        OlmoLayer(
            Attention(
                config, layer, qkv_bias=bias, o_bias=bias, qk_norm="all_heads", sliding_window=config.window(layer)
            ),
            GatedMLP(config),
        )
        for layer in range(config.num_hidden_layers)
    ]
    causal_lm(builder, config, layers)
