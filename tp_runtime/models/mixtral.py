"""Mixtral: Mistral with a mixture of experts in every layer."""

from tp_runtime.checkpoints.config import ModelConfig
from tp_runtime.models.layers.attention import Attention
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.models.layers.decoder import DecoderLayer, causal_lm
from tp_runtime.models.layers.experts import Experts, SparseMLP


def describe(builder: GraphBuilder, config: ModelConfig) -> None:
    mlp = SparseMLP(Experts(config, config.intermediate_size, config.hf.num_experts_per_tok))
    layers = [
        DecoderLayer(Attention(config, layer, sliding_window=config.window(layer)), mlp)
        for layer in range(config.num_hidden_layers)
    ]
    causal_lm(builder, config, layers)
