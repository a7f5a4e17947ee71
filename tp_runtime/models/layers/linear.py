"""Linear layers split by output (column) or by input (row), with an adapter for every token."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tp_plugins.bias import Bias
from tp_plugins.dora import Dora
from tp_plugins.fp8_gemm import Fp8Gemm
from tp_plugins.lora import Lora
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.models.layers.gemm import GemmOutput, Projection, multiply
from tp_workers.ir.graph import AdapterTarget
from tp_workers.weights.sources import Range, Slice


def adapt(builder: GraphBuilder, x: str, projections: Sequence[Projection], gemm: GemmOutput) -> str:
    """Add LoRA and DoRA to a GEMM. Both are linear in the rank's columns, so they need no collective."""
    module, first_row = len(builder.targets), 0
    for one in projections:
        summed_over = builder.group if one.columns is not None else ()
        builder.target(
            AdapterTarget(
                one.name,
                "linear",
                one.shape,
                one.rows,
                one.columns,
                summed_over,
                gemm.op,
                gemm.weights,
                first_row,
            )
        )
        first_row += len(one.rows)
    widths = tuple(len(one.rows) for one in projections)
    return builder.add(Dora(module, widths), y=builder.add(Lora(module, widths), x=x, y=gemm.output))


def add_bias(builder: GraphBuilder, y: str, projections: Sequence[Projection]) -> str:
    parts = [Slice(builder.source(f"{one.name}.bias", one.shape[:1]), one.rows) for one in projections]
    return builder.add(Bias(), y=y, bias=builder.stack(f"{projections[0].name}.bias", parts))


@dataclass(frozen=True)
class MergedColumnParallelLinear:
    """Column layers that read one input, as one GEMM. The output has each one's columns in turn."""

    projections: tuple[Projection, ...]
    bias: bool = False

    def __call__(self, builder: GraphBuilder, x: str) -> str:
        y = adapt(builder, x, self.projections, multiply(builder, x, self.projections))
        return add_bias(builder, y, self.projections) if self.bias else y


@dataclass(frozen=True)
class RowParallelLinear:
    """Each rank multiplies its `columns` of the input, and the ranks' results are summed."""

    name: str
    in_features: int
    out_features: int
    bias: bool
    columns: Range

    def __call__(self, builder: GraphBuilder, x: str) -> str:
        whole = [
            Projection(self.name, (self.out_features, self.in_features), Range(0, self.out_features), self.columns)
        ]
        gemm = multiply(builder, x, whole)
        overlapped = builder.quantization.fp8_route == "overlapped" and isinstance(gemm.op, Fp8Gemm)
        y = builder.sum_over_ranks(adapt(builder, x, whole, gemm), overlapped)
        return add_bias(builder, y, whole) if self.bias else y
