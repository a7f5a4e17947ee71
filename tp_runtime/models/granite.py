"""Granite: Llama with multipliers on the embeddings, the attention scores, the residual branches and the logits."""

from tp_plugins.errors import ModelError
from tp_plugins.soft_cap import SoftCap
from tp_runtime.checkpoints.config import ModelConfig
from tp_runtime.models.layers.attention import Attention
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.models.layers.decoder import DecoderLayer, GatedMLP, causal_lm, embed_tokens


def describe(builder: GraphBuilder, config: ModelConfig) -> None:
    hf, bias = config.hf, config.attention_bias
    for name in ("attention_multiplier", "logits_scaling"):
        if not getattr(hf, name) > 0:
            raise ModelError(f"{name} is {getattr(hf, name)}, where a positive number was expected")
    layers = [
        DecoderLayer(
            Attention(config, layer, qkv_bias=bias, o_bias=bias, scale=float(hf.attention_multiplier)),
            GatedMLP(config, bias=config.mlp_bias),
            residual_multiplier=float(hf.residual_multiplier),
        )
        for layer in range(config.num_hidden_layers)
    ]
    embeddings = embed_tokens(builder, config, float(hf.embedding_multiplier))
    causal_lm(builder, config, layers, embeddings, SoftCap(1 / hf.logits_scaling) if hf.logits_scaling != 1 else None)
