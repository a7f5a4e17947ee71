"""Linear layers split by output (column) or by input (row), with an adapter for every token."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tp_plugins.bias import Bias
from tp_plugins.dora import Dora
from tp_plugins.fp8_gemm import Fp8Gemm
from tp_plugins.lora import Lora
from tp_runtime.models.layers.builder import Builder
from tp_runtime.models.layers.gemm import Product, Projection, multiply
from tp_workers.ir.graph import Site
from tp_workers.weights.sources import Range, Slice


def adapt(net: Builder, x: str, projections: Sequence[Projection], product: Product) -> str:
    """Add LoRA and DoRA to a product. Both are linear in the rank's columns, so they need no collective."""
    module, first_row = len(net.sites), 0
    for one in projections:
        summed_over = net.group if one.columns is not None else ()
        net.site(
            Site(
                one.name,
                "linear",
                one.shape,
                one.rows,
                one.columns,
                summed_over,
                product.op,
                product.weights,
                first_row,
            )
        )
        first_row += len(one.rows)
    widths = tuple(len(one.rows) for one in projections)
    return net.add(Dora(module, widths), y=net.add(Lora(module, widths), x=x, y=product.output))


def add_bias(net: Builder, y: str, projections: Sequence[Projection]) -> str:
    parts = [Slice(net.source(f"{one.name}.bias", one.shape[:1]), one.rows) for one in projections]
    return net.add(Bias(), y=y, bias=net.stack(f"{projections[0].name}.bias", parts))


@dataclass(frozen=True)
class FusedColumns:
    """Column layers that read one input, as one product. The output has each one's columns in turn."""

    projections: tuple[Projection, ...]
    bias: bool = False

    def __call__(self, net: Builder, x: str) -> str:
        y = adapt(net, x, self.projections, multiply(net, x, self.projections))
        return add_bias(net, y, self.projections) if self.bias else y


@dataclass(frozen=True)
class RowLinear:
    """Each rank multiplies its `columns` of the input, and the ranks' results are summed."""

    name: str
    in_features: int
    out_features: int
    bias: bool
    columns: Range

    def __call__(self, net: Builder, x: str) -> str:
        whole = [
            Projection(self.name, (self.out_features, self.in_features), Range(0, self.out_features), self.columns)
        ]
        product = multiply(net, x, whole)
        overlapped = net.quantization.fp8_route == "overlapped" and isinstance(product.op, Fp8Gemm)
        y = net.sum_over_ranks(adapt(net, x, whole, product), overlapped)
        return add_bias(net, y, whole) if self.bias else y
