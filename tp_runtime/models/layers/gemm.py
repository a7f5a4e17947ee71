"""The GEMM x W^T, for each way that W may be stored. A new scheme adds a function and one line to `_SCHEMES`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tp_plugins.errors import ModelError
from tp_plugins.fp8_gemm import Fp8Gemm
from tp_plugins.gemm import Gemm
from tp_plugins.qserve_gemm import QServeGemm
from tp_plugins.quantize import GROUP, Quantize
from tp_plugins.registry import AnyPlugin
from tp_plugins.w4a16_gemm import W4A16Gemm
from tp_runtime.models.layers.builder import GraphBuilder
from tp_workers.weights.loaders import Fp8Weights, InputScale, QServeWeights, W4A16Weights
from tp_workers.weights.matrices.fp8 import Fp8Matrix
from tp_workers.weights.matrices.w4a8 import W4A8Matrix
from tp_workers.weights.matrices.w4a8_files import AnyW4A8Matrix
from tp_workers.weights.matrices.w4a16 import AnyW4A16Matrix, W4A16Matrix
from tp_workers.weights.matrices.w4a16_shard import W4A16Shard
from tp_workers.weights.sources import Range, Slice


@dataclass(frozen=True)
class Projection:
    """A module of the checkpoint, and the part of its weight [out_features, in_features] that this rank holds."""

    name: str
    shape: tuple[int, int]
    rows: Range
    columns: Range | None = None


@dataclass(frozen=True)
class GemmOutput:
    """x W^T for some stacked projections, before adapters and bias."""

    output: str
    op: AnyPlugin
    weights: dict[str, str]


def add_gemm(builder: GraphBuilder, x: str, projections: Sequence[Projection]) -> GemmOutput:
    """Add one GEMM for projections that read the same input, with their weights stacked."""
    matrices = [builder.quantization.matrix(projection.name, projection.shape) for projection in projections]
    schemes = [matrix.scheme if matrix else "unquantised" for matrix in matrices]
    if len(set(schemes)) > 1:
        found = "; ".join(
            f"{projection.name}.weight is {scheme}" for projection, scheme in zip(projections, schemes, strict=True)
        )
        raise ModelError(f"layers that read one input must be quantised alike, but {found}")
    build = next(build for kind, build in _SCHEMES.items() if isinstance(matrices[0], kind))
    return build(builder, x, projections, matrices)


def _unquantized(
    builder: GraphBuilder, x: str, projections: Sequence[Projection], matrices: Sequence[None]
) -> GemmOutput:
    parts = [
        Slice(builder.source(f"{projection.name}.weight", projection.shape), projection.rows, projection.columns)
        for projection in projections
    ]
    weights = {"weight": builder.stack(f"{projections[0].name}.weight", parts)}
    return GemmOutput(builder.add(Gemm(), x=x, **weights), Gemm(), weights)


def _fp8(builder: GraphBuilder, x: str, projections: Sequence[Projection], matrices: Sequence[Fp8Matrix]) -> GemmOutput:
    name, activations, route = projections[0].name, matrices[0].activations, builder.quantization.fp8_route
    columns, offset = _columns(projections[0], matrices[0].grouped or activations == "group")
    parts = tuple((matrix, projection.rows) for matrix, projection in zip(matrices, projections, strict=True))
    weights = builder.store(f"{name}.weight", Fp8Weights(columns, offset, parts))
    inputs = {"x": x}
    if scales := tuple(matrix.input_scale for matrix in matrices if matrix.input_scale):
        inputs |= builder.store(f"{name}.input_scale", InputScale(scales))
    if activations != "none":
        inputs = _quantize_input(builder, Quantize("fp8", activations == "group", offset), inputs)
    op = Fp8Gemm(builder.dtype, len(columns), offset, "auto" if route == "overlapped" else route)
    return GemmOutput(builder.add(op, **inputs, **weights), op, weights)


def _w4a8(
    builder: GraphBuilder, x: str, projections: Sequence[Projection], matrices: Sequence[AnyW4A8Matrix]
) -> GemmOutput:
    columns, offset = _columns(projections[0], matrices[0].grouped)
    parts = tuple((matrix, projection.rows) for matrix, projection in zip(matrices, projections, strict=True))
    weights = builder.store(f"{projections[0].name}.weight", QServeWeights(columns, offset, parts))
    op = QServeGemm(builder.dtype, len(columns), offset)
    return GemmOutput(
        builder.add(op, **_quantize_input(builder, Quantize("int8", offset=offset), {"x": x}), **weights), op, weights
    )


def _w4a16(
    builder: GraphBuilder, x: str, projections: Sequence[Projection], matrices: Sequence[AnyW4A16Matrix]
) -> GemmOutput:
    columns, _ = _columns(projections[0], grouped=False)
    parts = tuple((matrix, projection.rows) for matrix, projection in zip(matrices, projections, strict=True))
    weights = builder.store(f"{projections[0].name}.weight", W4A16Weights(W4A16Shard.plan(parts, columns)))
    op = W4A16Gemm(builder.dtype, len(columns))
    return GemmOutput(builder.add(op, x=x, **weights), op, weights)


def _columns(projection: Projection, grouped: bool) -> tuple[Range, int]:
    """This rank's input columns, and how far into a quantisation group they start."""
    columns = projection.columns or Range(0, projection.shape[1])
    return columns, columns.start % GROUP if grouped else 0


def _quantize_input(builder: GraphBuilder, op: Quantize, inputs: dict[str, str]) -> dict[str, str]:
    return dict(zip(op.roles, builder.add_many(op, len(op.roles), **inputs), strict=True))


_SCHEMES: dict[type, Callable[[GraphBuilder, str, Sequence[Projection], Any], GemmOutput]] = {
    type(None): _unquantized,
    Fp8Matrix: _fp8,
    W4A8Matrix: _w4a8,
    W4A16Matrix: _w4a16,
}
