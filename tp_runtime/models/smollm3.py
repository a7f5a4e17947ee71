"""SmolLM3: Llama with no RoPE in some layers."""

from tp_plugins.errors import ModelError
from tp_runtime.checkpoints.config import ModelConfig
from tp_runtime.models.layers.attention import Attention
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.models.layers.decoder import DecoderLayer, GatedMLP, causal_lm


def describe(builder: GraphBuilder, config: ModelConfig) -> None:
    bias, has_rope = config.attention_bias, config.hf.no_rope_layers  # despite the name, 1 is a layer with RoPE
    if len(has_rope) < config.num_hidden_layers:
        raise ModelError("no_rope_layers does not have num_hidden_layers entries")
    layers = [
        DecoderLayer(
            Attention(
                config,
                layer,
                qkv_bias=bias,
                o_bias=bias,
                rope=bool(has_rope[layer]),
                sliding_window=config.window(layer),
            ),
            GatedMLP(config, bias=config.mlp_bias),
        )
        for layer in range(config.num_hidden_layers)
    ]
    causal_lm(builder, config, layers)
