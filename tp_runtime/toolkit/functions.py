"""Operations without weights of their own."""

from __future__ import annotations

from dataclasses import replace

from tp_plugins.activation import ActAndMul
from tp_plugins.errors import RequestError
from tp_plugins.matmul import MatMul
from tp_runtime.toolkit.tracing import Form, Value, trace_of


def gemm(a: Value, b: Value, *, transa: bool = False, transb: bool = False, plugin: bool = True) -> Value:
    """The matrix product of two whole values, on the ranks that have both.

    With `plugin=False`, the TensorRT engine computes it in a layer of its own.
    """
    trace = trace_of(a)
    left, right = a._form, trace.form_of(b, "the second operand of gemm")
    group = tuple(rank for rank in left.group if rank in right.group)
    if left.sharded or right.sharded or not group or left.dtype != right.dtype:
        raise RequestError(f"gemm needs whole operands of one type on a common rank, not {left} and {right}")
    if len(right.rows) > 1 or (transa and len(left.rows) > 1):
        raise RequestError(f"only an untransposed first operand of gemm may be padded, not {left} and {right}")
    *rows, depth = a.shape[::-1] if transa else a.shape
    inner, width = b.shape[::-1] if transb else b.shape
    if depth != inner or not inner or not width:
        raise RequestError(f"gemm cannot multiply {(*rows, depth)} by {(inner, width)}, after transposing")
    op, fixed = MatMul(bool(transa), bool(transb), native=not plugin), [b._name, *([a._name] if transa else [])]
    form = Form(tuple(rows), (width,), left.dtype, group)
    return trace.emit_many(form, 1, lambda builder: [builder.add(op, a=a._name, b=b._name)], fixed=fixed)[0]


def silu_mul(gate_up: Value) -> Value:
    """silu(gate) * up, from a column layer whose two modules are gate and up, or from the halves of a whole value."""
    trace, form = trace_of(gate_up), gate_up._form
    half, odd = divmod(gate_up.shape[-1], 2)
    if odd or form.sections not in ((half, half), *([] if form.sharded else [(2 * half,)])):
        raise RequestError(f"silu_mul needs gate and up of one width, not {form} with modules of {form.sections}")
    return trace.emit(replace(form, sections=(half,)), lambda builder: builder.add(ActAndMul(), y=gate_up._name))
