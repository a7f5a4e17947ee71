"""Linear layers split by output (column) or by input (row), where each token may have its own adapter."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from tp_plugins.bias import Bias
from tp_plugins.dora import Dora
from tp_plugins.fp8_gemm import Fp8Gemm
from tp_plugins.lora import Lora
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.models.layers.gemm import GemmOutput, Projection, add_gemm
from tp_workers.ir.graph import AdapterTarget
from tp_workers.weights.sources import Range, Slice


def fused(name: str, *parts: Projection) -> tuple[Projection, ...]:
    """The parts as rows of one module, in which they lie one below the other.

    A rank holds a range of each. Every range is an adapter target of that name, with its own copy of A.
    """
    firsts = [0, *itertools.accumulate(part.shape[0] for part in parts)]
    shape = firsts.pop(), parts[0].shape[1]
    return tuple(
        Projection(name, shape, Range(first + part.rows.start, first + part.rows.stop))
        for first, part in zip(firsts, parts, strict=True)
    )


def add_adapters(builder: GraphBuilder, x: str, projections: Sequence[Projection], gemm: GemmOutput) -> str:
    """Add LoRA and DoRA to a GEMM. Both are linear in the rank's columns, so they need no collective."""
    module, first_row = len(builder.targets), 0
    for projection in projections:
        summed_over = builder.group if projection.columns is not None else ()
        builder.target(
            AdapterTarget(
                projection.name,
                "linear",
                projection.shape,
                projection.rows,
                projection.columns,
                summed_over,
                gemm.op,
                gemm.weights,
                first_row,
            )
        )
        first_row += len(projection.rows)
    widths = tuple(len(projection.rows) for projection in projections)
    return builder.add(Dora(module, widths), y=builder.add(Lora(module, widths), x=x, y=gemm.output))


def add_bias(builder: GraphBuilder, y: str, projections: Sequence[Projection]) -> str:
    parts = [
        Slice(builder.source(f"{projection.name}.bias", projection.shape[:1]), projection.rows)
        for projection in projections
    ]
    return builder.add(Bias(), y=y, bias=builder.stack(f"{projections[0].name}.bias", parts))


@dataclass(frozen=True)
class MergedColumnParallelLinear:
    """Column-parallel layers that read the same input, as one GEMM. Their outputs lie side by side."""

    projections: tuple[Projection, ...]
    bias: bool = False

    def __call__(self, builder: GraphBuilder, x: str) -> str:
        y = add_adapters(builder, x, self.projections, add_gemm(builder, x, self.projections))
        return add_bias(builder, y, self.projections) if self.bias else y


@dataclass(frozen=True)
class ReplicatedLinear:
    """Every rank holds and computes all of it."""

    name: str
    in_features: int
    out_features: int

    def __call__(self, builder: GraphBuilder, x: str) -> str:
        projection = Projection(self.name, (self.out_features, self.in_features), Range(0, self.out_features))
        return MergedColumnParallelLinear((projection,))(builder, x)


@dataclass(frozen=True)
class RowParallelLinear:
    """Each rank multiplies its `columns` of the input, and an all-reduce sums the results."""

    name: str
    in_features: int
    out_features: int
    bias: bool
    columns: Range
    reduce_results: bool = True

    def __call__(self, builder: GraphBuilder, x: str) -> str:
        projections = [
            Projection(self.name, (self.out_features, self.in_features), Range(0, self.out_features), self.columns)
        ]
        gemm = add_gemm(builder, x, projections)
        overlapped = builder.quantization.fp8_route == "overlapped" and isinstance(gemm.op, Fp8Gemm)
        y = add_adapters(builder, x, projections, gemm)
        y = builder.sum_over_ranks(y, overlapped) if self.reduce_results else y
        return add_bias(builder, y, projections) if self.bias else y
