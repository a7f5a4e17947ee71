"""Linear layers split by output (column) or by input (row), with an adapter for every request."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real

from torch import Tensor

from tp_plugins.columns import Columns
from tp_plugins.errors import ConfigError, RequestError
from tp_plugins.norm import RmsNorm
from tp_plugins.quantize import FP8
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.models.layers.gemm import Projection, add_gemm
from tp_runtime.models.layers.linear import add_adapters, add_bias
from tp_runtime.toolkit import checks
from tp_runtime.toolkit.fp8 import Fp8Params, Fp8Quantization
from tp_runtime.toolkit.layer import DType, Layer, Split
from tp_runtime.toolkit.params import LoraRuntimeParams
from tp_runtime.toolkit.tracing import Form, Trace, Value, trace_of
from tp_runtime.toolkit.weights import Weight
from tp_workers.ir.graph import AdapterTarget, AllGather
from tp_workers.weights.sources import Range, Slice


@dataclass(frozen=True)
class AllReduceParams:
    """What follows a row layer's sum over ranks: h = sum + the layer's bias + `bias` + `residual`.

    With `norm_weight` the layer returns (RMSNorm(h), h), and on a GPU one kernel does the additions and the norm.
    """

    bias: Tensor | None = None
    residual: Value | None = None
    norm_weight: Tensor | None = None
    eps: float = 1e-6


class _Linear(Layer):
    def __init__(
        self,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor] | None,
        split: Split,
        dtype: DType | None,
        use_fp8: bool | Fp8Params,
        tp_group: Sequence[int] | None,
        strict_dtype: bool,
        max_lora_rank: int,
    ) -> None:
        self._weights = [Weight(checks.floats(weight, "a weight", (2,))) for weight in weights]
        self._biases = [Weight(checks.floats(bias, "a bias", (1,))) for bias in biases or ()]
        shapes = [weight.shape for weight in self._weights]
        if len({shape[1] for shape in shapes}) != 1:
            raise ConfigError(f"a layer needs one or more weights with the same number of inputs, not {shapes}")
        if biases is not None and (found := [bias.shape for bias in self._biases]) != [shape[:1] for shape in shapes]:
            raise ConfigError(f"weights of shapes {shapes} cannot have biases of shapes {found}")
        most = checks.integer(max_lora_rank, "max_lora_rank", 1, checks.MAX_LORA_RANK)
        dtype = self._weights[0].tensor.dtype if dtype is None else dtype
        super().__init__(shapes[0][1], [shape[0] for shape in shapes], split, dtype, tp_group, most)
        self._strict = bool(strict_dtype)
        params = use_fp8 if isinstance(use_fp8, Fp8Params) else Fp8Params()
        self._fp8 = Fp8Quantization(params, self._weights) if use_fp8 else None
        for weight in self._weights:
            if weight.tensor.element_size() == 1 and not (use_fp8 and weight.tensor.dtype == FP8):
                raise ConfigError(f"a weight is {weight.tensor.dtype}; only {FP8} is supported, and needs use_fp8")

    def _input(self, x: Value, wanted: Form) -> str:
        fp8, name = self._fp8, x._name
        if x.dtype == FP8:
            if not fp8 or not fp8.takes_fp8:
                raise RequestError(
                    "an input in FP8 needs a layer with use_fp8=Fp8Params(activation_scaling_factor=...)"
                )
            x = x._trace.emit(replace(x._form, dtype=self._dtype), lambda builder: fp8.widen(builder, name))
        return self._accept(x, wanted, self._strict)._name

    def _projections(self, trace: Trace, rank: int, weights: Sequence[Weight], role: str) -> list[Projection]:
        """They are named by their content and by how the rank holds them, so that equal shards are stored once."""
        x, y = self._forms(trace, ())
        columns = x.parts(rank)[0] if x.sharded else None
        held = f"{'+'.join(weight.name for weight in weights)} {self._split} {y.group} {self._dtype} "
        held += self._fp8.name if self._fp8 else ""
        for index, weight in enumerate(weights):
            trace.declare(f"{held} {index}.{role}", weight)
        return [
            Projection(f"{held} {index}", (width, self._inputs), rows, columns)
            for index, (width, rows) in enumerate(zip(self._widths, y.parts(rank), strict=True))
        ]

    def _gemm(self, trace: Trace, builder: GraphBuilder, x: str, adapted: bool) -> str:
        projections = self._projections(trace, builder.rank, self._weights, "weight")
        if self._fp8:
            self._fp8.apply(builder, [projection.name for projection in projections])
        gemm = add_gemm(builder, x, projections)
        return add_adapters(builder, x, projections, gemm) if adapted else gemm.output

    def _add_biases(self, trace: Trace, builder: GraphBuilder, y: str, biases: Sequence[Weight]) -> str:
        return add_bias(builder, y, self._projections(trace, builder.rank, biases, "bias")) if biases else y

    def _target(self, trace: Trace, rank: int, module: int) -> AdapterTarget:
        """Where the rank finds a module's weight, once it has what `trace` then says that it needs."""
        builder = trace.builder(rank, self._forms(trace, ())[1])
        builder.close_graph("call", (), [self._gemm(trace, builder, "x", adapted=True)])
        trace.keep(builder)
        return builder.targets[module - len(self._widths)]


class ColumnLinear(_Linear):
    """x W^T + b, with each rank computing some of the outputs from the whole input.

    `weight` is [out_features, in_features]. A list of weights (q, k and v, say) makes one layer of several modules.
    """

    def __init__(
        self,
        weight: Tensor | Sequence[Tensor],
        bias: Tensor | Sequence[Tensor] | None = None,
        *,
        dtype: DType | None = None,
        use_fp8: bool | Fp8Params = False,
        tp_group: Sequence[int] | None = None,
        gather_output: bool = True,
        strict_dtype: bool = False,
        max_lora_rank: int = 256,
    ) -> None:
        biases = None if bias is None else _listed(bias)
        super().__init__(_listed(weight), biases, "column", dtype, use_fp8, tp_group, strict_dtype, max_lora_rank)
        self._gather = bool(gather_output)

    def __call__(
        self, x: Value, lora_runtime_params: LoraRuntimeParams | None = None, *, is_cross_attention: bool = False
    ) -> Value:
        trace = trace_of(x, fp8=True)
        wanted, form = self._forms(trace, x._form.rows)
        adapters = None if lora_runtime_params is None else self._assign(x, lora_runtime_params, is_cross_attention)
        name = self._input(x, wanted)

        def describe(builder: GraphBuilder) -> str:
            y = self._add_biases(trace, builder, self._gemm(trace, builder, name, bool(adapters)), self._biases)
            return _gather(builder, y, form) if self._gather and form.sharded else y

        return trace.emit(replace(form, sharded=form.sharded and not self._gather), describe, adapters)


Linear = ColumnLinear


class RowLinear(_Linear):
    """x W^T + b, with each rank multiplying its part of the input and the results summed over the ranks."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        dtype: DType | None = None,
        use_fp8: bool | Fp8Params = False,
        tp_group: Sequence[int] | None = None,
        strict_dtype: bool = False,
        max_lora_rank: int = 256,
    ) -> None:
        biases = None if bias is None else [bias]
        super().__init__([weight], biases, "row", dtype, use_fp8, tp_group, strict_dtype, max_lora_rank)

    def __call__(
        self,
        x: Value,
        lora_runtime_params: LoraRuntimeParams | None = None,
        all_reduce_params: AllReduceParams | None = None,
        *,
        is_cross_attention: bool = False,
    ) -> Value | tuple[Value, ...]:
        trace, after = trace_of(x, fp8=True), AllReduceParams() if all_reduce_params is None else all_reduce_params
        wanted, form = self._forms(trace, x._form.rows)
        biases, norm = self._vectors(after)
        adapters = None if lora_runtime_params is None else self._assign(x, lora_runtime_params, is_cross_attention)
        residual = after.residual
        if residual is not None:
            trace.form_of(residual, "the residual")
            residual = self._accept(residual, form, self._strict, "the residual")
        name = self._input(x, wanted)

        def total(builder: GraphBuilder) -> str:
            y = self._gemm(trace, builder, name, bool(adapters))
            y = builder.sum_over_ranks(y, overlapped=builder.quantization.fp8_route == "overlapped")
            return self._add_biases(trace, builder, y, biases)

        if norm is None:
            h = trace.emit(form, total, adapters)
            return h if residual is None else h + residual

        def normed(builder: GraphBuilder) -> tuple[str, ...]:
            inputs = {"x": total(builder)} | ({} if residual is None else {"residual": residual._name})
            trace.declare(norm.name, norm)
            weight = builder.stack(f"{norm.name} {form.dtype}", [Slice(builder.source(norm.name, norm.shape))])
            module = builder.target(AdapterTarget(norm.name, "norm", norm.shape, Range(0, norm.shape[0])))
            return builder.add_many(RmsNorm(module, float(after.eps)), 2, weight=weight, **inputs)

        return trace.emit_many(form, 2, normed, adapters)

    def _vectors(self, after: AllReduceParams) -> tuple[list[Weight], Weight | None]:
        """The one bias to add, if any, and the norm's weight."""
        if not isinstance(after, AllReduceParams):
            raise ConfigError(f"expected AllReduceParams, not {type(after).__name__}")
        if not isinstance(after.eps, Real) or not 0 <= after.eps < math.inf:
            raise ConfigError(f"eps must be a number of at least 0, not {after.eps!r:.40}")
        given = {"bias": after.bias, "norm_weight": after.norm_weight}
        vectors = {name: checks.floats(value, name, (1,)) for name, value in given.items() if value is not None}
        for name, vector in vectors.items():
            if len(vector) != self._widths[0]:
                raise ConfigError(f"{name} has {len(vector)} values, but the layer has {self._widths[0]} outputs")
        biases = self._biases
        if "bias" in vectors:
            biases = [Weight(sum((bias.tensor for bias in biases), vectors["bias"].double()))]
        return biases, Weight(vectors["norm_weight"]) if "norm_weight" in vectors else None


def _listed(tensors: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return tensors if isinstance(tensors, list | tuple) else [tensors]  # type: ignore[list-item]


def _gather(builder: GraphBuilder, y: str, form: Form) -> str:
    """The gather lays the ranks' parts side by side, so several sections must then be put together."""
    runs = [form.runs(rank) for rank in form.group]
    widths = tuple(own[-1][1] for own in runs)
    y = builder.add(AllGather(form.group, widths), x=y)
    if len(form.sections) == 1:
        return y
    starts = [0, *itertools.accumulate(widths[:-1])]
    placed = [[(first + start, first + stop) for start, stop in own] for first, own in zip(starts, runs, strict=True)]
    return builder.add(Columns(tuple(itertools.chain.from_iterable(zip(*placed, strict=True)))), x=y)
