"""Gemma 4: Gemma 3's layers with larger global heads, shared KV caches, per-layer inputs and experts."""

from dataclasses import dataclass

from tp_plugins.activation import Gate
from tp_plugins.errors import ModelError
from tp_plugins.norm import RmsNorm
from tp_plugins.soft_cap import SoftCap
from tp_runtime.checkpoints.config import ModelConfig
from tp_runtime.models.gemma3 import GemmaLayer, embedding_scale
from tp_runtime.models.layers.attention import Attention
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.models.layers.decoder import GatedMLP, Module, causal_lm, embed_tokens
from tp_runtime.models.layers.experts import Experts, router
from tp_runtime.models.layers.linear import ReplicatedLinear
from tp_runtime.models.layers.norm import ResidualStream, RMSNorm
from tp_runtime.models.layers.vocabulary import VocabParallelEmbedding
from tp_workers.ir.graph import AdapterTarget
from tp_workers.weights.sources import Range, Slice


@dataclass(frozen=True)
class Gemma4Layer:
    config: ModelConfig
    layer: int
    per_layer_inputs: str | None

    def __call__(self, builder: GraphBuilder, name: str, hidden: ResidualStream) -> None:
        config, kv_owner = self.config, self._kv_owner()
        self_attn = Attention(
            config,
            self.layer,
            qkv_bias=config.attention_bias,
            o_bias=config.attention_bias,
            qk_norm="head",
            v_norm=True,
            k_is_v=config.hf.attention_k_eq_v and not config.window(self.layer),
            kv_owner=kv_owner,
            scale=1.0,
            sliding_window=config.window(self.layer),
        )
        widening = 2 if kv_owner and config.hf.use_double_wide_mlp else 1
        dense = GatedMLP(config, intermediate_size=widening * config.intermediate_size)
        mlp = _with_experts(config, name, dense, hidden) if config.num_experts else dense
        GemmaLayer(self_attn, mlp)(builder, name, hidden)
        if self.per_layer_inputs:  # its projections are too small to repay a third all-reduce
            width = config.hf.hidden_size_per_layer_input
            x = ReplicatedLinear(f"{name}.per_layer_input_gate", config.hidden_size, width)(builder, hidden.read())
            x = builder.add(Gate(config.activation, self.layer * width), y=x, up=self.per_layer_inputs)
            x = ReplicatedLinear(f"{name}.per_layer_projection", width, config.hidden_size)(builder, x)
            hidden.add(x, f"{name}.post_per_layer_input_norm")
        hidden.scale(f"{name}.layer_scalar")

    def _kv_owner(self) -> str | None:
        """Each of the last layers reads the cache of the last layer of its type that has one."""
        types, shared = self.config.layer_types, self.config.hf.num_kv_shared_layers
        if self.layer < len(types) - shared:
            return None
        if not (owners := [layer for layer in range(len(types) - shared) if types[layer] == types[self.layer]]):
            raise ModelError(f"num_kv_shared_layers is {shared}, which leaves no {types[self.layer]} layer a KV cache")
        return f"model.layers.{owners[-1]}.self_attn"


def _with_experts(config: ModelConfig, layer: str, dense: Module, hidden: ResidualStream) -> Module:
    """Experts beside the dense MLP. Each has a norm after it, so each has an all-reduce of its own."""
    size, eps = config.hidden_size, config.rms_norm_eps
    experts = Experts(config, config.hf.moe_intermediate_size, config.hf.top_k_experts)

    def mlp(builder: GraphBuilder, name: str, x: str) -> str:
        def vector(name: str, size: int) -> str:
            return builder.stack(f"{layer}.{name}", [Slice(builder.source(f"{layer}.{name}", (size,)))])

        def norm(name: str, **inputs: str) -> str:
            module, weight = RMSNorm(f"{layer}.{name}", size, eps).declare(builder)
            return builder.add_many(RmsNorm(0, eps, post_module=module), 2, post_weight=weight, **inputs)[0]

        y = norm("post_feedforward_layernorm_1", x=dense(builder, name, x))
        module = builder.target(AdapterTarget(f"{layer}.router.scale", "norm", (size,), Range(0, size)))
        router_norm = RmsNorm(0, eps, post_module=module, scale=size**-0.5)
        x = builder.add_many(router_norm, 2, x=hidden.residual, post_weight=vector("router.scale", size))[0]
        routed = experts(
            builder,
            f"{layer}.experts",
            router_logits=router(builder, config, f"{layer}.router.proj", x),
            x=norm("pre_feedforward_layernorm_2", x=hidden.residual),
            expert_scales=vector("router.per_expert_scale", config.num_experts),
        )
        return norm("post_feedforward_layernorm_2", x=routed, residual=y)

    return mlp


def _per_layer_inputs(builder: GraphBuilder, config: ModelConfig, embeddings: str) -> str | None:
    """[tokens, layers width]: (norm(projection(embeddings) / sqrt(hidden_size)) + a second embedding) / sqrt(2)."""
    if config.model_type != "gemma4_text" or not (width := config.hf.hidden_size_per_layer_input):
        return None
    if config.hf.vocab_size_per_layer_input != config.vocab_size:
        raise ModelError("a vocab_size_per_layer_input other than vocab_size is not supported")
    layers, scale = config.num_hidden_layers, 2**-0.5
    own = VocabParallelEmbedding(
        "model.embed_tokens_per_layer", config.vocab_size, layers * width, embedding_scale(builder, width) * scale
    )(builder)
    x = ReplicatedLinear("model.per_layer_model_projection", config.hidden_size, layers * width)(builder, embeddings)
    eps = config.rms_norm_eps * config.hidden_size  # in a norm, the same as dividing x by sqrt(hidden_size)
    module, weight = RMSNorm("model.per_layer_projection_norm", width, eps).declare(builder)
    norm = RmsNorm(0, eps, post_module=module, scale=scale, groups=layers)
    return builder.add_many(norm, 2, x=x, post_weight=weight, residual=own)[0]


def describe(builder: GraphBuilder, config: ModelConfig) -> None:
    embeddings = embed_tokens(builder, config, embedding_scale(builder, config.hidden_size))
    per_layer_inputs = _per_layer_inputs(builder, config, embeddings)
    layers = [Gemma4Layer(config, layer, per_layer_inputs) for layer in range(config.num_hidden_layers)]
    cap = config.hf.final_logit_softcapping
    causal_lm(builder, config, layers, embeddings, SoftCap(cap=cap) if cap else None)
