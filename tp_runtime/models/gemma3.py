"""Gemma 3: norms before and after each module, scaled embeddings, and sliding and global layers with their own RoPE."""

from dataclasses import dataclass

import torch

from tp_plugins.soft_cap import SoftCap
from tp_plugins.tensors import dtype_of
from tp_runtime.checkpoints.config import ModelConfig
from tp_runtime.models.layers.attention import Attention
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.models.layers.decoder import GatedMLP, Module, causal_lm, embed_tokens
from tp_runtime.models.layers.norm import ResidualStream


@dataclass(frozen=True)
class GemmaLayer:
    self_attn: Module
    mlp: Module

    def __call__(self, builder: GraphBuilder, name: str, hidden: ResidualStream) -> None:
        x = self.self_attn(builder, f"{name}.self_attn", hidden.read(f"{name}.input_layernorm"))
        hidden.add(x, f"{name}.post_attention_layernorm")
        x = self.mlp(builder, f"{name}.mlp", hidden.read(f"{name}.pre_feedforward_layernorm"))
        hidden.add(x, f"{name}.post_feedforward_layernorm")


def embedding_scale(builder: GraphBuilder, width: int) -> float:
    """Gemma was trained with the square root rounded to its dtype."""
    return torch.tensor(width**0.5).to(dtype_of(builder.dtype)).item()


def describe(builder: GraphBuilder, config: ModelConfig) -> None:
    layers = [
        GemmaLayer(
            Attention(
                config,
                layer,
                qkv_bias=config.attention_bias,
                o_bias=config.attention_bias,
                qk_norm="head",
                scale=config.hf.query_pre_attn_scalar**-0.5,
                sliding_window=config.window(layer),
            ),
            GatedMLP(config),
        )
        for layer in range(config.num_hidden_layers)
    ]
    embeddings = embed_tokens(builder, config, embedding_scale(builder, config.hidden_size))
    # transformers never applies attn_logit_softcapping, and its multimodal class does not apply this one either.
    cap = None if config.multimodal else config.hf.final_logit_softcapping
    causal_lm(builder, config, layers, embeddings, SoftCap(cap=cap) if cap else None)
