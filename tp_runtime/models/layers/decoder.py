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
from tp_runtime.models.layers.norm import Norm
from tp_runtime.models.layers.sharding import split
from tp_runtime.models.layers.vocabulary import VocabParallelEmbedding


@dataclass(frozen=True)
class GatedMlp:
    config: ModelConfig
    bias: bool = False

    def __call__(self, builder: GraphBuilder, name: str, x: str) -> str:
        hidden, inner = self.config.hidden_size, self.config.intermediate_size
        ours = split(inner, len(builder.group))[builder.rank]
        gate_up = tuple(Projection(f"{name}.{part}", (inner, hidden), ours) for part in ("gate_proj", "up_proj"))
        gated = builder.add(SiluMul(), y=MergedColumnParallelLinear(gate_up, self.bias)(builder, x))
        return RowParallelLinear(f"{name}.down_proj", inner, hidden, self.bias, ours)(builder, gated)


def decoder(builder: GraphBuilder, config: ModelConfig, attentions: Sequence[Attention], mlp: GatedMlp) -> None:
    """Add the graphs `body` (tokens to hidden states), `head` and `adapted_head`, with one layer an attention."""

    def norm(name: str, x: str, residual: str | None) -> tuple[str, str]:
        return Norm(name, config.hidden_size, config.rms_norm_eps)(builder, x, residual)

    vocabulary = VocabParallelEmbedding(config.vocab_size, config.hidden_size, config.tie_word_embeddings)
    x, residual = vocabulary.embed(builder, "tokens"), None
    for index, attention in enumerate(attentions):
        layer = f"model.layers.{index}"
        x, residual = norm(f"{layer}.input_layernorm", x, residual)
        x = attention(builder, f"{layer}.self_attn", x)
        x, residual = norm(f"{layer}.post_attention_layernorm", x, residual)
        x = mlp(builder, f"{layer}.mlp", x)
    x, _ = norm("model.norm", x, residual)
    builder.close_graph("body", ["tokens"], [x])
    vocabulary.add_heads(builder)
