"""A mixture of experts. Every rank holds a range of every expert's inner width."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from msgspec.structs import replace

from tp_plugins.errors import ConfigError, ModelError
from tp_plugins.moe import MXFP4_GROUP, FusedMoe
from tp_plugins.quantize import GROUP
from tp_runtime.checkpoints.config import ModelConfig
from tp_runtime.checkpoints.quantization import Quantization
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.models.layers.gemm import Projection
from tp_runtime.models.layers.linear import MergedColumnParallelLinear, fused
from tp_runtime.models.layers.sharding import split
from tp_workers.ir.graph import AdapterTarget
from tp_workers.weights.loaders import ExpertWeights
from tp_workers.weights.matrices.experts import Fp8Experts, StackedExperts
from tp_workers.weights.matrices.fp8 import Fp8Matrix
from tp_workers.weights.sources import Range, Slice

_UNIT = 32  # columns that stay on one rank: the fewest that may share a scale


def router(builder: GraphBuilder, config: ModelConfig, name: str, x: str, width: int = 0, bias: bool = False) -> str:
    """Logits [tokens, `width` or num_experts] on every rank. Rounding would change choices, so it is not quantised."""
    width = width or config.num_experts
    linear = MergedColumnParallelLinear((Projection(name, (width, config.hidden_size), Range(0, width)),), bias)
    return linear(dataclasses.replace(builder, quantization=Quantization()), x)  # which adds to the same graph


@dataclass(frozen=True)
class Experts:
    """The routed experts of a layer, and the all-reduce after them."""

    config: ModelConfig
    intermediate_size: int
    top_k: int
    renormalize: bool = True
    # gpt-oss's: (alpha, limit) of the activation. Its experts have biases, are transposed and interleave gate and up.
    clamped: tuple[float, float] | None = None

    def __call__(self, builder: GraphBuilder, name: str, **inputs: str) -> str:
        """`inputs` are those of `FusedMoe` that are not the experts' weights."""
        count, size, hidden_size = self.config.num_experts, self.intermediate_size, self.config.hidden_size
        if not 1 <= (self.top_k or 0) <= count:
            raise ModelError(f"config.json sends each token to {self.top_k} experts, but num_experts is {count}")
        shard = self._split(len(builder.group))[builder.rank]
        gate, up = (Projection(part, (size, hidden_size), shard) for part in ("gate_proj", "up_proj"))
        down = Projection("down_proj", (hidden_size, size), Range(0, hidden_size), shard)
        scale_group = math.gcd(shard.start, GROUP)  # a rank's columns may begin inside an FP8 block
        op = FusedMoe(len(builder.targets), self.top_k, self.renormalize)
        op = replace(op, activation=self.config.activation, scale_group=scale_group)
        if self.clamped:
            op = replace(op, activation="clamped_swiglu", alpha=self.clamped[0], limit=self.clamped[1])
            gate_up: tuple[Projection, ...] = (Projection("gate_up_proj", (2 * size, hidden_size), shard.scaled(2)),)
        else:
            gate_up = fused("gate_up_proj", gate, up) if self.config.fused_experts else (gate, up)
        weights: dict[str, str] = {}
        for role, parts in (("gate_up", gate_up), ("down", (down,))):
            experts = [
                [dataclasses.replace(part, name=f"{name}.{expert}.{part.name}") for part in parts]
                for expert in range(count)
            ]
            for number, stack in enumerate(self._stacks(builder, role, experts, op.scale_group)):
                weights |= builder.store(f"{name}.{role}.{number}", ExpertWeights(stack))
        for part, first_row in ((gate, 0), (up, len(shard)), (down, 0)):
            summed_over = builder.group if part is down else ()
            place = part.shape, part.rows, part.columns, summed_over, op, weights, first_row
            builder.target(AdapterTarget(f"{name}.{part.name}", "experts", *place, count, bool(self.clamped)))
        return builder.sum_over_ranks(builder.add(op, **inputs, **weights))

    def _split(self, ranks: int) -> list[Range]:
        size = self.intermediate_size
        if not isinstance(size, int) or size < 1:
            raise ModelError(f"config.json gives the experts an inner width (moe_intermediate_size) of {size}")
        if (units := -(-size // _UNIT)) < ranks:
            raise ConfigError(f"tensor_parallel_size is {ranks}, but experts of width {size} fill only {units} ranks")
        return [Range(part.start * _UNIT, min(part.stop * _UNIT, size)) for part in split(units, ranks)]

    def _stacks(
        self, builder: GraphBuilder, role: str, experts: list[list[Projection]], scale_group: int
    ) -> list[StackedExperts | Fp8Experts]:
        """The tensors of gate_up or of down, from each expert's modules."""
        if fp8 := self._fp8(builder, role, experts, scale_group):
            return [fp8]
        gpt_oss = bool(self.clamped)
        stack = StackedExperts(role, (), builder.dtype, interleaved=gpt_oss and role == "gate_up")
        if builder.quantization.mxfp4:
            blocks, scales = zip(*(_mxfp4(builder, part) for (part,) in experts), strict=True)
            stacks = [replace(stack, experts=blocks, dtype="uint8")]
            stacks.append(replace(stack, role=f"{role}_scales", experts=scales, dtype="uint8"))
        else:
            slices = tuple(tuple(_weight(builder, part, gpt_oss) for part in parts) for parts in experts)
            stacks = [replace(stack, experts=slices, transposed=gpt_oss)]
        if gpt_oss and (role == "gate_up" or builder.rank == 0):
            biases = ((Slice(builder.source(f"{part.name}.bias", part.shape[:1]), part.rows),) for (part,) in experts)
            stacks.append(replace(stack, role=f"{role}_bias", experts=tuple(biases)))
        return [*stacks]

    def _fp8(
        self, builder: GraphBuilder, role: str, experts: list[list[Projection]], scale_group: int
    ) -> Fp8Experts | None:
        """None if they are not quantised as linear layers are."""
        parts, found = [part for parts in experts for part in parts], []
        for part in parts:
            matrix = builder.quantization.matrix(part.name, part.shape[::-1] if self.clamped else part.shape)
            if matrix and (self.clamped or not isinstance(matrix, Fp8Matrix)):
                raise ModelError(
                    f"{part.name} would be {matrix.scheme}, which is not supported for experts; they may be "
                    f"unquantised or in {'MXFP4' if self.clamped else 'FP8'}"
                )
            if isinstance(matrix, Fp8Matrix):
                found.append((matrix, part.rows))
        if not found:
            return None
        if len(found) < len(parts) or len({matrix.grouped for matrix, _ in found}) > 1:
            raise ModelError(f"{parts[0].name} and the other experts of its layer must be quantised alike")
        return Fp8Experts(
            role, len(experts), tuple(found), parts[0].columns or Range(0, parts[0].shape[1]), scale_group
        )


@dataclass(frozen=True)
class SparseMLP:
    """A router called `gate`, and its experts."""

    experts: Experts

    def __call__(self, builder: GraphBuilder, name: str, x: str, **inputs: str) -> str:
        logits = router(builder, self.experts.config, f"{name}.gate", x)
        return self.experts(builder, f"{name}.experts", x=x, router_logits=logits, **inputs)


def _weight(builder: GraphBuilder, part: Projection, transposed: bool) -> Slice:
    if transposed:
        return Slice(builder.source(f"{part.name}.weight", part.shape[::-1]), part.columns, part.rows)
    return Slice(builder.source(f"{part.name}.weight", part.shape), part.rows, part.columns)


def _mxfp4(builder: GraphBuilder, part: Projection) -> tuple[tuple[Slice], tuple[Slice]]:
    assert builder.quantization.mxfp4
    blocks, scales = builder.quantization.mxfp4(part.name, part.shape)
    groups = part.columns and Range(part.columns.start // MXFP4_GROUP, part.columns.stop // MXFP4_GROUP)
    return (Slice(blocks, part.rows, groups),), (Slice(scales, part.rows, groups),)
