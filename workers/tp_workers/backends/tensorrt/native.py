"""The operators that become TensorRT's own layers. A plugin with such a form adds one line to `NATIVE`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tp_plugins.activation import ActAndMul
from tp_plugins.add import Add
from tp_plugins.batch import ForwardBatch
from tp_plugins.bias import Bias
from tp_plugins.cast import Cast
from tp_plugins.contract import Plugin, Specs, Tensors, TensorSpec
from tp_plugins.gemm import Gemm
from tp_plugins.matmul import MatMul
from tp_plugins.tensors import dtype_of
from tp_workers.backends.tensorrt.library import JUST_IN_TIME, TYPES, trt

Definition = Any  # trt.INetworkDefinition
Operand = Any  # trt.ITensor

_FLOAT = trt.DataType.FLOAT
_HALVES = np.array([0], np.int32), np.array([1], np.int32)  # TensorRT reads constants only when it builds


class SplitGemm(Plugin, frozen=True):
    """`Gemm` as split-K's partial sums [tokens, splits, N], each from one run of K, for an epilogue to sum.

    TensorRT-RTX divides a GEMM only by its outputs, so a few tokens and a narrow weight leave most of a GPU idle.
    As a batch of GEMMs, the same work makes that many times the thread blocks.
    """

    splits: int

    @staticmethod
    def pays(width: int, depth: int) -> bool:
        return width <= 8192 and depth >= 2048 and depth % 256 == 0

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        return (TensorSpec((inputs["x"].shape[0], self.splits, inputs["weight"].shape[0]), inputs["x"].dtype),)

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        return (
            torch.einsum("tsk,nsk->tsn", *(inputs[role].unflatten(1, (self.splits, -1)) for role in ("x", "weight"))),
        )


def _cast(net: Definition, x: Operand, dtype: Any) -> Operand:
    return net.add_cast(x, dtype).get_output(0)


def _combine(net: Definition, a: Operand, operation: str, b: Operand) -> Operand:
    return net.add_elementwise(a, b, getattr(trt.ElementWiseOperation, operation)).get_output(0)


def _shuffle(net: Definition, x: Operand, shape: tuple[int, ...] = (), order: tuple[int, ...] = ()) -> Operand:
    """Reshape, where 0 keeps a dimension, and then permute."""
    layer = net.add_shuffle(x)
    if shape:
        layer.reshape_dims = shape
    if order:
        layer.second_transpose = order
    return layer.get_output(0)


def _gemm(net: Definition, a: Operand, transa: bool, b: Operand, transb: bool) -> Operand:
    """With the accuracy that the other backends have."""
    ways = {False: trt.MatrixOperation.NONE, True: trt.MatrixOperation.TRANSPOSE}

    def multiply(left: Operand, right: Operand) -> Operand:
        return net.add_matrix_multiply(left, ways[transa], right, ways[transb]).get_output(0)

    if a.dtype == trt.DataType.HALF:  # the casts are fused away, and keep the sums from being float16
        return _cast(net, multiply(_cast(net, a, _FLOAT), _cast(net, b, _FLOAT)), a.dtype)
    if a.dtype == _FLOAT and JUST_IN_TIME:
        # TensorRT-RTX rounds float32 operands to 11 bits whatever its flags say. Their first 8 bits pass unchanged,
        # and the rest is so small that rounding it costs little.
        high_a, high_b = (_cast(net, _cast(net, x, trt.DataType.BF16), _FLOAT) for x in (a, b))
        low_a, low_b = _combine(net, a, "SUB", high_a), _combine(net, b, "SUB", high_b)
        rest = _combine(net, multiply(high_a, low_b), "SUM", multiply(low_a, b))
        return _combine(net, multiply(high_a, high_b), "SUM", rest)
    return multiply(a, b)


def _split_gemm(net: Definition, op: SplitGemm, inputs: Mapping[str, Operand]) -> Operand:
    (width, depth), swap = inputs["weight"].shape, (1, 0, 2)
    x = _shuffle(net, inputs["x"], (0, op.splits, depth // op.splits), swap)
    weight = _shuffle(net, inputs["weight"], (width, op.splits, depth // op.splits), swap)
    return _shuffle(net, _gemm(net, x, False, weight, True), order=swap)


def _act_and_mul(net: Definition, op: ActAndMul, inputs: Mapping[str, Operand]) -> Operand:
    y = inputs["y"]
    halves = _shuffle(net, _cast(net, y, _FLOAT), (0, 2, y.shape[1] // 2))
    gate, up = (net.add_gather(halves, net.add_constant((), index).get_output(0), 1).get_output(0) for index in _HALVES)
    kind = trt.ActivationType.GELU_TANH if op.activation == "gelu_tanh" else trt.ActivationType.SIGMOID
    activated = net.add_activation(gate, kind).get_output(0)
    if op.activation == "silu":
        activated = _combine(net, activated, "PROD", gate)
    return _cast(net, _combine(net, activated, "PROD", up), y.dtype)


NATIVE: dict[type, Callable[[Definition, Any, Mapping[str, Operand]], Operand]] = {
    ActAndMul: _act_and_mul,
    Add: lambda net, op, inputs: _combine(net, inputs["a"], "SUM", inputs["b"]),
    Bias: lambda net, op, inputs: _combine(net, inputs["y"], "SUM", _shuffle(net, inputs["bias"], (1, -1))),
    Cast: lambda net, op, inputs: _cast(net, inputs["x"], TYPES[dtype_of(op.dtype)]),
    Gemm: lambda net, op, inputs: _gemm(net, inputs["x"], False, inputs["weight"], True),
    MatMul: lambda net, op, inputs: _gemm(net, inputs["a"], op.transa, inputs["b"], op.transb),
    SplitGemm: _split_gemm,
}


def is_native(op: object) -> bool:
    return type(op) in NATIVE and getattr(op, "native", True)
