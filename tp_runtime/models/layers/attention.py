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
from tp_runtime.models.layers.norm import Norm
from tp_runtime.models.layers.sharding import split_heads
from tp_workers.ir.graph import KVCacheSpec
from tp_workers.weights.loaders import Angles


@dataclass(frozen=True)
class Attention:
    config: ModelConfig
    qkv_bias: bool = False
    output_bias: bool = False
    head_norms: bool = False
    window: int = 0

    def __call__(self, builder: GraphBuilder, name: str, x: str) -> str:
        config, size = self.config, self.config.head_dim
        heads = split_heads(config.num_attention_heads, config.num_key_value_heads, len(builder.group))[builder.rank]
        q_width, kv_width = config.num_attention_heads * size, config.num_key_value_heads * size
        projections = (
            Projection(f"{name}.q_proj", (q_width, config.hidden_size), heads.queries.scaled(size)),
            Projection(f"{name}.k_proj", (kv_width, config.hidden_size), heads.keys.scaled(size)),
            Projection(f"{name}.v_proj", (kv_width, config.hidden_size), heads.keys.scaled(size)),
        )
        qkv = MergedColumnParallelLinear(projections, self.qkv_bias)(builder, x)

        caches = {"keys": f"{name}.keys", "values": f"{name}.values"}
        cache = builder.cache or KVCacheSpec(
            (), len(heads.keys), size, "float8_e4m3fn" if builder.quantization.fp8_cache else builder.dtype
        )
        builder.cache = replace(cache, names=(*cache.names, *caches.values()))
        rope = Rope(len(heads.queries), len(heads.keys), size)
        inputs = caches | builder.store("rope", Angles(config.rope_frequencies, config.max_position_embeddings))
        if self.head_norms:
            module, inputs["q_norm"] = Norm(f"{name}.q_norm", size, config.rms_norm_eps).declare(builder)
            _, inputs["k_norm"] = Norm(f"{name}.k_norm", size, config.rms_norm_eps).declare(builder)
            rope = replace(rope, norm_module=module, eps=config.rms_norm_eps)
        mixed = builder.add(PagedAttention(self.window), q=builder.add(rope, y=qkv, **inputs), **caches)
        output = RowParallelLinear(
            f"{name}.o_proj", q_width, config.hidden_size, self.output_bias, heads.queries.scaled(size)
        )
        return output(builder, mixed)
