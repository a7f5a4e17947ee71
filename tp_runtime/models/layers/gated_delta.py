"""Gated DeltaNet, split by heads."""

from __future__ import annotations

from dataclasses import dataclass

from msgspec.structs import replace

from tp_plugins.errors import ConfigError, ModelError
from tp_plugins.gated_delta import MAX_HEAD_DIM, MAX_TAPS, GatedDeltaNet
from tp_runtime.checkpoints.config import ModelConfig
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.models.layers.gemm import Projection
from tp_runtime.models.layers.linear import MergedColumnParallelLinear, RowParallelLinear, fused
from tp_runtime.models.layers.norm import RMSNorm
from tp_runtime.models.layers.sharding import split_heads
from tp_workers.weights.loaders import Stacked
from tp_workers.weights.sources import Range, Slice


@dataclass(frozen=True)
class LinearAttention:
    """Several value heads share a key head, as query heads do in attention, and ranks divide them in the same way."""

    config: ModelConfig

    def __post_init__(self) -> None:
        hf = self.config.hf
        limits = {"key_head_dim": MAX_HEAD_DIM, "value_head_dim": MAX_HEAD_DIM, "conv_kernel_dim": MAX_TAPS}
        for name, limit in limits.items():
            if not 1 <= (value := getattr(hf, f"linear_{name}")) <= limit:
                raise ModelError(f"linear_{name} is {value}; supported are 1 to {limit}")
        key_heads, value_heads = hf.linear_num_key_heads, hf.linear_num_value_heads
        if not 0 < key_heads <= value_heads or value_heads % key_heads:
            raise ModelError("linear_num_value_heads is not a positive multiple of linear_num_key_heads")
        if self.config.activation != "silu":
            raise ModelError(f"hidden_act={hf.hidden_act!r} is not supported in linear attention, only silu")

    def __call__(self, builder: GraphBuilder, name: str, x: str) -> str:
        hf, hidden_size, eps = self.config.hf, self.config.hidden_size, self.config.rms_norm_eps
        key_dim, value_dim, taps = hf.linear_key_head_dim, hf.linear_value_head_dim, hf.linear_conv_kernel_dim
        key_size, value_size = hf.linear_num_key_heads * key_dim, hf.linear_num_value_heads * value_dim
        key_heads, value_heads = self._heads(builder)
        qk = Projection("", (key_size, hidden_size), key_heads.scaled(key_dim))
        z = Projection(f"{name}.in_proj_z", (value_size, hidden_size), value_heads.scaled(value_dim))
        qkv = _whole_if_possible(fused(f"{name}.in_proj_qkv", qk, qk, z))
        b, a = (Projection(f"{name}.in_proj_{x}", (hf.linear_num_value_heads, hidden_size), value_heads) for x in "ba")
        out_proj = RowParallelLinear(f"{name}.out_proj", value_size, hidden_size, False, z.rows)

        inputs = _project(builder, x, (*qkv, z), (b, a))
        conv1d = builder.source(f"{name}.conv1d.weight", (qkv[0].shape[0], 1, taps))
        inputs["conv_weight"] = builder.stack(f"{name}.conv1d.weight", [Slice(conv1d, part.rows) for part in qkv])
        for role in ("A_log", "dt_bias"):
            ours = Slice(builder.source(f"{name}.{role}", (hf.linear_num_value_heads,)), value_heads)
            inputs |= builder.store(f"{name}.{role}", Stacked((ours,), "float32", role))
        norm_module, inputs["norm_weight"] = RMSNorm(f"{name}.norm", value_dim, eps).declare(builder)
        op = GatedDeltaNet(len(key_heads), len(value_heads), key_dim, value_dim, norm_module, eps)
        cache, states = builder.declare_cache(name, op.state_spec(taps, builder.dtype))
        return out_proj(builder, builder.add(replace(op, cache=cache), **inputs, **states))

    def _heads(self, builder: GraphBuilder) -> tuple[Range, Range]:
        """This rank's key heads and value heads."""
        key_heads, value_heads = self.config.hf.linear_num_key_heads, self.config.hf.linear_num_value_heads
        if (ranks := len(builder.group)) > value_heads:
            raise ConfigError(f"tensor_parallel_size is {ranks}, but linear_num_value_heads is only {value_heads}")
        heads = split_heads(value_heads, key_heads, ranks)[builder.rank]
        return heads.keys, heads.queries


def _whole_if_possible(parts: tuple[Projection, ...]) -> tuple[Projection, ...]:
    """A rank with every row of a fused module needs only one copy of an adapter's A."""
    name, shape = parts[0].name, parts[0].shape
    whole = sum(len(part.rows) for part in parts) == shape[0]
    return (Projection(name, shape, Range(0, shape[0])),) if whole else parts


def _project(
    builder: GraphBuilder, x: str, wide: tuple[Projection, ...], gates: tuple[Projection, ...]
) -> dict[str, str]:
    """One GEMM, or two for the many quantised checkpoints that leave the gates' few rows as they were."""
    matrices = [builder.quantization.matrix(part.name, part.shape) for part in (wide[0], gates[0])]
    alike = len({matrix and matrix.scheme for matrix in matrices}) == 1
    groups = {"y": wide + gates} if alike else {"y": wide, "gates": gates}
    return {role: MergedColumnParallelLinear(projections)(builder, x) for role, projections in groups.items()}
