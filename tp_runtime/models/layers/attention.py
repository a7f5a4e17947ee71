"""Self-attention, split by heads."""

from __future__ import annotations

from dataclasses import dataclass

from msgspec.structs import replace

from tp_plugins.attention import PagedAttention
from tp_plugins.rope import Rope
from tp_runtime.checkpoints.config import ModelConfig
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.models.layers.gemm import Projection
from tp_runtime.models.layers.linear import MergedColumnParallelLinear, RowParallelLinear
from tp_runtime.models.layers.norm import RMSNorm
from tp_runtime.models.layers.sharding import Heads, split_heads
from tp_workers.ir.graph import KVCacheSpec
from tp_workers.weights.loaders import Angles


@dataclass(frozen=True)
class Attention:
    config: ModelConfig
    qkv_bias: bool = False
    o_bias: bool = False
    qk_norm: bool = False
    sliding_window: int = 0  # 0 for none

    def __call__(self, builder: GraphBuilder, name: str, x: str) -> str:
        config, head_dim = self.config, self.config.head_dim
        heads = split_heads(config.num_attention_heads, config.num_key_value_heads, len(builder.group))[builder.rank]
        q_size, kv_size = config.num_attention_heads * head_dim, config.num_key_value_heads * head_dim
        q_rows, kv_rows = heads.queries.scaled(head_dim), heads.keys.scaled(head_dim)
        q_proj = Projection(f"{name}.q_proj", (q_size, config.hidden_size), q_rows)
        k_proj = Projection(f"{name}.k_proj", (kv_size, config.hidden_size), kv_rows)
        v_proj = Projection(f"{name}.v_proj", (kv_size, config.hidden_size), kv_rows)
        qkv_proj = MergedColumnParallelLinear((q_proj, k_proj, v_proj), self.qkv_bias)
        o_proj = RowParallelLinear(f"{name}.o_proj", q_size, config.hidden_size, self.o_bias, q_rows)

        qkv = qkv_proj(builder, x)  # [tokens, (heads + 2 kv_heads) head_dim], of this rank's heads
        kv_cache = self._kv_cache(builder, name, heads)
        q = self._rotary_emb(builder, name, heads, qkv, kv_cache)  # [tokens, heads head_dim]
        return o_proj(builder, builder.add(PagedAttention(self.sliding_window), q=q, **kv_cache))

    def _kv_cache(self, builder: GraphBuilder, name: str, heads: Heads) -> dict[str, str]:
        names = {"keys": f"{name}.keys", "values": f"{name}.values"}
        dtype = "float8_e4m3fn" if builder.quantization.fp8_cache else builder.dtype
        spec = builder.cache or KVCacheSpec((), len(heads.keys), self.config.head_dim, dtype)
        builder.cache = replace(spec, names=(*spec.names, *names.values()))
        return names

    def _rotary_emb(self, builder: GraphBuilder, name: str, heads: Heads, qkv: str, kv_cache: dict[str, str]) -> str:
        """One op normalises and rotates q and k, writes k and v to the KV cache, and returns q."""
        config = self.config
        rope = Rope(len(heads.queries), len(heads.keys), config.head_dim)
        inputs = kv_cache | builder.store("rope", Angles(config.inv_freq, config.max_position_embeddings))
        if self.qk_norm:
            module, inputs["q_norm"] = RMSNorm(f"{name}.q_norm", config.head_dim, config.rms_norm_eps).declare(builder)
            _, inputs["k_norm"] = RMSNorm(f"{name}.k_norm", config.head_dim, config.rms_norm_eps).declare(builder)
            rope = replace(rope, norm_module=module, eps=config.rms_norm_eps)
        return builder.add(rope, y=qkv, **inputs)
