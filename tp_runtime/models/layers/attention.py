"""Self-attention, split by heads."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from tp_plugins.activation import Gate
from tp_plugins.attention import PagedAttention
from tp_plugins.cache import KVCacheSpec
from tp_plugins.norm import MeanSquares
from tp_plugins.rope import Rope
from tp_runtime.checkpoints.config import ModelConfig
from tp_runtime.checkpoints.rope import ALL_LAYERS
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.models.layers.gemm import Projection
from tp_runtime.models.layers.linear import MergedColumnParallelLinear, RowParallelLinear, fused
from tp_runtime.models.layers.norm import RMSNorm
from tp_runtime.models.layers.sharding import Heads, split_heads
from tp_workers.weights.loaders import Angles
from tp_workers.weights.sources import Slice


@dataclass(frozen=True)
class Attention:
    config: ModelConfig
    layer: int
    qkv_bias: bool = False
    o_bias: bool = False
    fused_qkv: bool = False  # the checkpoint has one qkv_proj
    qk_norm: Literal["head", "all_heads"] | None = None  # what an RMSNorm of q, and one of k, runs over
    v_norm: bool = False  # an RMSNorm without a weight on each head of v
    k_is_v: bool = False  # there is no v_proj, and k_proj's output serves for both
    kv_owner: str | None = None  # the earlier module whose KV cache this one reads, having no k_proj or v_proj
    rope: bool = True
    position_scale: tuple[float, int] | None = None  # (beta, n): q grows by 1 + beta log(1 + position // n)
    scale: float = 0.0  # of the scores; 0 for 1 / sqrt(head_dim)
    sliding_window: int = 0  # 0 for none
    output_gate: bool = False  # q_proj also gives a sigmoid gate for each head's output
    sinks: bool = False  # each head has a learnt score that joins its softmax

    def __call__(self, builder: GraphBuilder, name: str, x: str) -> str:
        config, head_dim = self.config, self._head_dim
        heads = self._split(builder)[builder.rank]
        queries_per_kv_head = len(heads.queries) // len(heads.keys)
        spec = KVCacheSpec(len(heads.keys), head_dim, builder.kv_cache_dtype, queries_per_kv_head, self.sliding_window)
        cache, kv_cache = builder.declare_cache(self.kv_owner or name, spec)
        q_size, q_columns = config.num_attention_heads * head_dim, heads.queries.scaled(head_dim)
        o_proj = RowParallelLinear(f"{name}.o_proj", q_size, config.hidden_size, self.o_bias, q_columns)

        qkv = MergedColumnParallelLinear(self._projections(name, heads), self.qkv_bias)(builder, x)
        q, *gate = self._rotary_emb(builder, name, heads, qkv, cache, kv_cache)  # [tokens, heads head_dim]
        inputs = {"q": q, **kv_cache}
        if self.sinks:
            sinks = Slice(builder.source(f"{name}.sinks", (config.num_attention_heads,)), heads.queries)
            inputs["sinks"] = builder.stack(f"{name}.sinks", [sinks])
        x = builder.add(PagedAttention(self.sliding_window, scale=self.scale, cache=cache), **inputs)
        return o_proj(builder, builder.add(Gate("sigmoid"), y=gate[0], up=x) if gate else x)

    @property
    def _head_dim(self) -> int:
        return self.config.head_shapes[self.layer].head_dim

    @property
    def _kv_heads(self) -> int:
        return self.config.head_shapes[self.layer].num_key_value_heads

    def _split(self, builder: GraphBuilder) -> tuple[Heads, ...]:
        return split_heads(self.config.num_attention_heads, self._kv_heads, len(builder.group))

    def _projections(self, name: str, heads: Heads) -> tuple[Projection, ...]:
        config, head_dim = self.config, self._head_dim
        q_dim = 2 * head_dim if self.output_gate else head_dim
        q_shape = config.num_attention_heads * q_dim, config.hidden_size
        kv_shape = self._kv_heads * head_dim, config.hidden_size
        q_proj = Projection(f"{name}.q_proj", q_shape, heads.queries.scaled(q_dim))
        k_proj = Projection(f"{name}.k_proj", kv_shape, heads.keys.scaled(head_dim))
        v_proj = Projection(f"{name}.v_proj", kv_shape, heads.keys.scaled(head_dim))
        if self.fused_qkv:
            return fused(f"{name}.qkv_proj", q_proj, k_proj, v_proj)
        return (q_proj,) if self.kv_owner else (q_proj, k_proj) if self.k_is_v else (q_proj, k_proj, v_proj)

    def _rotary_emb(
        self, builder: GraphBuilder, name: str, heads: Heads, qkv: str, cache: int, kv_cache: dict[str, str]
    ) -> tuple[str, ...]:
        """One op normalises and rotates q and k, writes k and v to the KV cache, and returns q and any gate."""
        config = self.config
        op = Rope(len(heads.queries), 0, self._head_dim, gated=self.output_gate, position_scale=self.position_scale)
        inputs = self._angles(builder) if self.rope else {}
        if not self.kv_owner:
            op = replace(op, kv_heads=len(heads.keys), v_norm=self.v_norm, k_is_v=self.k_is_v, cache=cache)
            inputs |= kv_cache
        if self.qk_norm:
            op = replace(op, norm_module=len(builder.targets), eps=config.rms_norm_eps, norm_offset=config.norm_offset)
            norms = self._head_norms if self.qk_norm == "head" else self._whole_norms
            inputs |= norms(builder, name, qkv)
        return builder.add_many(op, 1 + self.output_gate, y=qkv, **inputs)

    def _angles(self, builder: GraphBuilder) -> dict[str, str]:
        config = self.config
        layer_type = ALL_LAYERS if ALL_LAYERS in config.frequencies else config.layer_types[self.layer]
        inv_freq, factor = config.frequencies[layer_type]
        return builder.store(f"{layer_type}.rope".lstrip("."), Angles(inv_freq, config.max_position_embeddings, factor))

    def _head_norms(self, builder: GraphBuilder, name: str, qkv: str) -> dict[str, str]:
        roles, eps = ("q_norm",) if self.kv_owner else ("q_norm", "k_norm"), self.config.rms_norm_eps
        return {role: RMSNorm(f"{name}.{role}", self._head_dim, eps).declare(builder)[1] for role in roles}

    def _whole_norms(self, builder: GraphBuilder, name: str, qkv: str) -> dict[str, str]:
        """The heads lie on several ranks, so their mean squares take an all-reduce of two numbers a token."""
        everyone, head_dim, eps = self._split(builder), self._head_dim, self.config.rms_norm_eps
        heads = everyone[builder.rank]
        q_size, k_size = self.config.num_attention_heads * head_dim, self._kv_heads * head_dim
        q_rows, k_rows = heads.queries.scaled(head_dim), heads.keys.scaled(head_dim)
        replicas = sum(other.keys == heads.keys for other in everyone)
        mean_squares = MeanSquares(widths=(len(q_rows), len(k_rows)), counts=(q_size, k_size * replicas))
        return {
            "q_norm": RMSNorm(f"{name}.q_norm", q_size, eps).declare(builder, q_rows)[1],
            "k_norm": RMSNorm(f"{name}.k_norm", k_size, eps).declare(builder, k_rows)[1],
            "mean_squares": builder.sum_over_ranks(builder.add(mean_squares, x=qkv)),
        }
