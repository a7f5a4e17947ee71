"""What the toolkit's layers share: a group, a type, and the checks of an input against them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import torch

from tp_plugins.cast import Cast
from tp_plugins.columns import Columns
from tp_plugins.errors import ConfigError, RequestError
from tp_runtime.toolkit import checks
from tp_runtime.toolkit.params import Assignment, LoraRuntimeParams, assign
from tp_runtime.toolkit.pool import Module
from tp_runtime.toolkit.tracing import Form, Trace, Value

Split = Literal["column", "row"] | None
DType = str | torch.dtype


class Layer:
    """Maps `inputs` features to modules of `widths`. Ranks share out the outputs (column) or the inputs (row)."""

    def __init__(
        self,
        inputs: int,
        widths: Sequence[int],
        split: Split,
        dtype: DType,
        tp_group: Sequence[int] | None,
        max_rank: int,
    ) -> None:
        if split not in ("column", "row", None):
            raise ConfigError(f"split is 'column', 'row' or None, not {split!r:.40}")
        self._inputs, self._widths, self._split, self._max_rank = inputs, tuple(widths), split, max_rank
        self._dtype, self._group = checks.dtype_name(dtype, "dtype"), checks.rank_group(tp_group)

    def _forms(self, trace: Trace, rows: tuple[int, ...]) -> tuple[Form, Form]:
        """Those of the input and of the output before any gather."""
        group = trace.group(self._group)
        several = len(group) > 1
        return (
            Form(rows, (self._inputs,), self._dtype, group, several and self._split == "row"),
            Form(rows, self._widths, self._dtype, group, several and self._split == "column"),
        )

    def _modules(self, trace: Trace) -> list[Module]:
        x, y = self._forms(trace, ())
        columns = tuple(x.parts(rank)[0] for rank in x.group)
        by_module = zip(*(y.parts(rank) for rank in y.group), strict=True)
        return [Module(y.group, self._dtype, columns, rows, self._max_rank) for rows in by_module]

    def _assign(self, x: Value, params: LoraRuntimeParams, cross_attention: bool) -> Assignment:
        return assign(params, self._modules(x._trace), x._form.rows, cross_attention, x._trace.pool)

    def _accept(self, x: Value, wanted: Form, strict: bool = False, what: str = "the input") -> Value:
        """`x` in the wanted form. A whole value can be cut and cast, but nothing moves between ranks unasked."""
        trace, form, layer = x._trace, x._form, type(self).__name__
        if (form.rows, sum(form.sections)) != (wanted.rows, sum(wanted.sections)) or set(wanted.group) - set(
            form.group
        ):
            raise RequestError(f"{what} of {layer} is {form}, where {wanted} is needed")
        if form.sharded and replace(form, dtype=wanted.dtype) != wanted:
            raise RequestError(f"{what} of {layer} is {form}, where {wanted} is needed; use gather_output=True")
        if strict and form.dtype != wanted.dtype:
            raise RequestError(f"{what} of {layer} is {form.dtype}, but the layer is {wanted.dtype} with strict_dtype")
        if wanted.sharded and not form.sharded:
            whole, starts = x, [start for start, _ in replace(wanted, sharded=False).runs(wanted.group[0])]

            def cut(rank: int) -> Columns:
                pairs = zip(starts, wanted.parts(rank), strict=True)
                return Columns(tuple((start + part.start, start + part.stop) for start, part in pairs))

            x = trace.emit(
                replace(wanted, dtype=form.dtype), lambda builder: builder.add(cut(builder.rank), x=whole._name)
            )
        if form.dtype != wanted.dtype:
            return trace.emit(wanted, lambda builder: builder.add(Cast(wanted.dtype), x=x._name))
        return x
