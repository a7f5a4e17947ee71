"""LoRA and DoRA as layers of their own. The linear layers apply both themselves, fused with their GEMM."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from tp_plugins import dora, lora
from tp_plugins.columns import Zeros
from tp_plugins.errors import ConfigError
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.toolkit import checks
from tp_runtime.toolkit.layer import DType, Layer, Split
from tp_runtime.toolkit.params import LoraRuntimeParams
from tp_runtime.toolkit.tracing import Form, Value, trace_of
from tp_workers.ir.graph import AdapterTarget


class Lora(Layer):
    """(x A^T) B^T for each module, with each request's own A and B. It is zero for a request of rank 0.

    `split` says which kind of linear layer it accompanies. With "row", the results are summed over the ranks.
    """

    def __init__(
        self,
        in_hidden_size: int,
        out_hidden_sizes: Sequence[int],
        *,
        dtype: DType = "float32",
        tp_group: Sequence[int] | None = None,
        split: Split = None,
        max_lora_rank: int = 256,
    ) -> None:
        inputs = checks.integer(in_hidden_size, "in_hidden_size", 1)
        most = checks.integer(max_lora_rank, "max_lora_rank", 1, checks.MAX_LORA_RANK)
        super().__init__(inputs, _sizes(out_hidden_sizes), split, dtype, tp_group, most)

    def __call__(
        self, x: Value, lora_runtime_params: LoraRuntimeParams, *, is_cross_attention: bool = False
    ) -> tuple[Value, ...]:
        trace = trace_of(x)
        wanted, form = self._forms(trace, x._form.rows)
        adapters = self._assign(x, lora_runtime_params, is_cross_attention)
        name = self._accept(x, wanted)._name

        def describe(builder: GraphBuilder) -> str:
            module, widths = _declare(builder, form)
            y = builder.add(lora.Lora(module, widths), x=name, y=builder.add(Zeros(sum(widths)), x=name))
            return builder.sum_over_ranks(y) if wanted.sharded else y

        return trace.emit(form, describe, adapters).split()


class Dora(Layer):
    """Multiplies each module's columns by the request's DoRA scale. A null pointer leaves them as they are."""

    def __init__(
        self,
        out_hidden_sizes: Sequence[int],
        *,
        dtype: DType = "float32",
        tp_group: Sequence[int] | None = None,
        split: Literal["column"] | None = None,
    ) -> None:
        if split == "row":
            raise ConfigError("a row layer's output is whole on every rank, so its Dora takes split=None")
        widths = _sizes(out_hidden_sizes)
        super().__init__(sum(widths), widths, split, dtype, tp_group, max_rank=0)

    def __call__(self, y: Value, lora_runtime_params: LoraRuntimeParams, *, is_cross_attention: bool = False) -> Value:
        trace = trace_of(y)
        _, form = self._forms(trace, y._form.rows)
        adapters = self._assign(y, lora_runtime_params, is_cross_attention)
        name = self._accept(y, form)._name
        return trace.emit(form, lambda builder: builder.add(dora.Dora(*_declare(builder, form)), y=name), adapters)


def _sizes(sizes: Sequence[int]) -> list[int]:
    if not isinstance(sizes, list | tuple) or not sizes:
        raise ConfigError(f"out_hidden_sizes must be a list with a width for each module, not {sizes!r:.40}")
    return [checks.integer(size, "a width in out_hidden_sizes", 1) for size in sizes]


def _declare(builder: GraphBuilder, form: Form) -> tuple[int, tuple[int, ...]]:
    """Number the modules. Returns the first number and the rank's widths."""
    parts = form.parts(builder.rank)
    numbers = [
        builder.target(AdapterTarget("", "linear", (width,), rows))
        for width, rows in zip(form.sections, parts, strict=True)
    ]
    return numbers[0], tuple(map(len, parts))
