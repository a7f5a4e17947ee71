"""The pre-norm decoder that the model families share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tp_plugins.activation import SiluMul
from tp_runtime.checkpoints.config import ModelConfig
from tp_runtime.models.layers.attention import Attention
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.models.layers.gemm import Projection
from tp_runtime.models.layers.linear import MergedColumnParallelLinear, RowParallelLinear
from tp_runtime.models.layers.norm import RMSNorm
from tp_runtime.models.layers.sharding import split
from tp_runtime.models.layers.vocabulary import VocabParallelEmbedding


@dataclass(frozen=True)
class GatedMLP:
    """down_proj(silu(gate_proj(x)) * up_proj(x)), split along the intermediate dimension."""

    config: ModelConfig
    bias: bool = False

    def __call__(self, builder: GraphBuilder, name: str, x: str) -> str:
        hidden_size, intermediate_size = self.config.hidden_size, self.config.intermediate_size
        shard = split(intermediate_size, len(builder.group))[builder.rank]
        gate_proj = Projection(f"{name}.gate_proj", (intermediate_size, hidden_size), shard)
        up_proj = Projection(f"{name}.up_proj", (intermediate_size, hidden_size), shard)
        gate_up_proj = MergedColumnParallelLinear((gate_proj, up_proj), self.bias)
        down_proj = RowParallelLinear(f"{name}.down_proj", intermediate_size, hidden_size, self.bias, shard)
        return down_proj(builder, builder.add(SiluMul(), y=gate_up_proj(builder, x)))


@dataclass(frozen=True)
class DecoderLayer:
    self_attn: Attention
    mlp: GatedMLP


def causal_lm(builder: GraphBuilder, config: ModelConfig, layers: Sequence[DecoderLayer]) -> None:
    """Add the graphs `body` (tokens to hidden states), `head` and `adapted_head` (hidden states to logits)."""

    def add_and_norm(name: str, x: str, residual: str | None) -> tuple[str, str]:
        return RMSNorm(name, config.hidden_size, config.rms_norm_eps)(builder, x, residual)

    embed_tokens = VocabParallelEmbedding(config.vocab_size, config.hidden_size, config.tie_word_embeddings)
    x, residual = embed_tokens(builder, "tokens"), None  # [tokens, hidden_size]
    for index, layer in enumerate(layers):
        name = f"model.layers.{index}"
        x, residual = add_and_norm(f"{name}.input_layernorm", x, residual)
        x = layer.self_attn(builder, f"{name}.self_attn", x)
        x, residual = add_and_norm(f"{name}.post_attention_layernorm", x, residual)
        x = layer.mlp(builder, f"{name}.mlp", x)
    x, _ = add_and_norm("model.norm", x, residual)
    builder.close_graph("body", ["tokens"], [x])
    embed_tokens.add_lm_head(builder)
