"""Ministral 3: Mistral whose queries grow with the logarithm of their position, as Llama 4's do."""

from tp_plugins.errors import ModelError
from tp_runtime.checkpoints.config import ModelConfig
from tp_runtime.models.layers.attention import Attention
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.models.layers.decoder import DecoderLayer, GatedMLP, causal_lm


def describe(builder: GraphBuilder, config: ModelConfig) -> None:
    beta, period = map(config.hf.rope_parameters.get, ("llama_4_scaling_beta", "original_max_position_embeddings"))
    if not isinstance(beta, int | float) or not isinstance(period, int) or period < 1:
        raise ModelError("ministral3's rope_parameters need llama_4_scaling_beta and original_max_position_embeddings")
    layers = [
        DecoderLayer(
            Attention(config, layer, position_scale=(float(beta), period), sliding_window=config.window(layer)),
            GatedMLP(config),
        )
        for layer in range(config.num_hidden_layers)
    ]
    causal_lm(builder, config, layers)
