"""The decoder that the model families share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tp_plugins.activation import ActAndMul
from tp_plugins.soft_cap import SoftCap
from tp_runtime.checkpoints.config import ModelConfig
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.models.layers.gemm import Projection
from tp_runtime.models.layers.linear import MergedColumnParallelLinear, RowParallelLinear, fused
from tp_runtime.models.layers.norm import ResidualStream
from tp_runtime.models.layers.sharding import split
from tp_runtime.models.layers.vocabulary import VocabParallelEmbedding, add_lm_head

# Each is called with its name in the checkpoint. A module maps [tokens, hidden_size] to the same, whole on every rank.
Module = Callable[[GraphBuilder, str, str], str]
Layer = Callable[[GraphBuilder, str, ResidualStream], None]

_EMBEDDING = "model.embed_tokens"


@dataclass(frozen=True)
class GatedMLP:
    """down_proj(act(gate_proj(x)) * up_proj(x)), split along the intermediate dimension."""

    config: ModelConfig
    bias: bool = False
    fused_gate_up: bool = False  # the checkpoint has one gate_up_proj
    intermediate_size: int | None = None  # by default the config's
    reduce_results: bool = True  # otherwise the result is this rank's term of the sum

    def __call__(self, builder: GraphBuilder, name: str, x: str) -> str:
        config = self.config
        hidden_size, intermediate_size = config.hidden_size, self.intermediate_size or config.intermediate_size
        shard = split(intermediate_size, len(builder.group))[builder.rank]
        gate_proj = Projection(f"{name}.gate_proj", (intermediate_size, hidden_size), shard)
        up_proj = Projection(f"{name}.up_proj", (intermediate_size, hidden_size), shard)
        projections = fused(f"{name}.gate_up_proj", gate_proj, up_proj) if self.fused_gate_up else (gate_proj, up_proj)
        gate_up_proj = MergedColumnParallelLinear(projections, self.bias)
        down_proj = RowParallelLinear(
            f"{name}.down_proj", intermediate_size, hidden_size, self.bias, shard, self.reduce_results
        )
        return down_proj(builder, builder.add(ActAndMul(config.activation), y=gate_up_proj(builder, x)))


@dataclass(frozen=True)
class DecoderLayer:
    """A norm before the token mixer, which is usually attention, and one before the MLP."""

    mixer: Module
    mlp: Module
    mixer_name: str = "self_attn"
    residual_multiplier: float = 1.0

    def __call__(self, builder: GraphBuilder, name: str, hidden: ResidualStream) -> None:
        x = self.mixer(builder, f"{name}.{self.mixer_name}", hidden.read(f"{name}.input_layernorm"))
        hidden.add(x, multiplier=self.residual_multiplier)
        x = self.mlp(builder, f"{name}.mlp", hidden.read(f"{name}.post_attention_layernorm"))
        hidden.add(x, multiplier=self.residual_multiplier)


def embed_tokens(builder: GraphBuilder, config: ModelConfig, scale: float = 1.0) -> str:
    """[tokens, hidden_size]. It comes first, since the embedding is the first adapter target."""
    return VocabParallelEmbedding(_EMBEDDING, config.vocab_size, config.hidden_size, scale)(builder)


def causal_lm(
    builder: GraphBuilder,
    config: ModelConfig,
    layers: Sequence[Layer],
    embeddings: str | None = None,
    soft_cap: SoftCap | None = None,
) -> None:
    """Add the graphs `body` (tokens to hidden states), `head` and `adapted_head` (hidden states to logits).

    A family that scales or reuses its `embeddings` gets them from `embed_tokens`. `soft_cap` applies to the logits.
    """
    hidden = ResidualStream(builder, config, embeddings or embed_tokens(builder, config))
    for index, layer in enumerate(layers):
        layer(builder, f"model.layers.{index}", hidden)
    builder.close_graph("body", ["tokens"], [hidden.read("model.norm")])
    stored_as = _EMBEDDING if config.tie_word_embeddings else "lm_head"
    add_lm_head(builder, stored_as, (config.vocab_size, config.hidden_size), soft_cap)
