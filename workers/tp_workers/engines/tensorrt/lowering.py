"""Turns a segment into a TensorRT plan. A plugin with a native form adds one line to `_NATIVE`."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tp_plugins.activation import SiluMul
from tp_plugins.add import Add
from tp_plugins.bias import Bias
from tp_plugins.cast import Cast
from tp_plugins.contract import Plugin
from tp_plugins.gemm import Gemm
from tp_plugins.matmul import MatMul
from tp_workers.engines.tensorrt import adapter
from tp_workers.engines.tensorrt.library import LOG, TYPES, toolchain, trt
from tp_workers.engines.tensorrt.ports import Port
from tp_workers.network import Network, Node
from tp_workers.sources import dtype_of

Definition = Any  # trt.INetworkDefinition
Operands = Mapping[str, Any]  # role -> trt.ITensor


class Profile(NamedTuple):
    """The token counts that a plan accepts, and the one that it is tuned for."""

    least: int
    usual: int
    most: int


PROFILES = (Profile(1, 64, 256), Profile(257, 2048, 8192), Profile(8193, 16384, 65536))


class Segment(Plugin, frozen=True):
    """Nodes that run as one plan.

    The weights of native layers are among the network's inputs, so a plan holds no copy of them. The weights and
    caches of plugins are resident: they keep their names, and the adapter looks them up when it runs.
    """

    network: Network
    ports: dict[str, Port]

    def key(self, profile: Profile) -> str:
        """Names the plan. Whatever would make a plan stale changes its key."""
        return hashlib.sha256(msgspec.json.encode((self, profile, toolchain()))).hexdigest()[:32]


def _cast(net: Definition, x: Any, dtype: Any) -> Any:
    return net.add_cast(x, dtype).get_output(0)


def _product(net: Definition, a: Any, transa: bool, b: Any, transb: bool) -> Any:
    """TensorRT may sum float16 products in float16, unless the operands are cast. It fuses the casts away."""
    ways = {False: trt.MatrixOperation.NONE, True: trt.MatrixOperation.TRANSPOSE}
    half = a.dtype == trt.DataType.HALF
    if half:
        a, b = (_cast(net, operand, trt.DataType.FLOAT) for operand in (a, b))
    y = net.add_matrix_multiply(a, ways[transa], b, ways[transb]).get_output(0)
    return _cast(net, y, trt.DataType.HALF) if half else y


def _reshape(net: Definition, x: Any, shape: tuple[int, ...]) -> Any:
    layer = net.add_shuffle(x)
    layer.reshape_dims = shape
    return layer.get_output(0)


def _sum(net: Definition, a: Any, b: Any) -> Any:
    return net.add_elementwise(a, b, trt.ElementWiseOperation.SUM).get_output(0)


def _silu_mul(net: Definition, op: SiluMul, inputs: Operands) -> Any:
    y = inputs["y"]
    halves = _reshape(net, _cast(net, y, trt.DataType.FLOAT), (0, 2, y.shape[1] // 2))
    gate, up = (net.add_gather(halves, net.add_constant((), index).get_output(0), 1).get_output(0) for index in _HALVES)
    result = net.add_activation(gate, trt.ActivationType.SIGMOID).get_output(0)
    for factor in (gate, up):
        result = net.add_elementwise(result, factor, trt.ElementWiseOperation.PROD).get_output(0)
    return _cast(net, result, y.dtype)


_HALVES = np.array([0], np.int32), np.array([1], np.int32)  # TensorRT reads constants only when it builds
_NATIVE: dict[type, Callable[[Definition, Any, Operands], Any]] = {
    Add: lambda net, op, inputs: _sum(net, inputs["a"], inputs["b"]),
    Bias: lambda net, op, inputs: _sum(net, inputs["y"], _reshape(net, inputs["bias"], (1, -1))),
    Cast: lambda net, op, inputs: _cast(net, inputs["x"], TYPES[dtype_of(op.dtype)]),
    Gemm: lambda net, op, inputs: _product(net, inputs["x"], False, inputs["weight"], True),
    MatMul: lambda net, op, inputs: _product(net, inputs["a"], op.transa, inputs["b"], op.transb),
    SiluMul: _silu_mul,
}


def is_native(op: object) -> bool:
    return type(op) in _NATIVE and getattr(op, "native", True)


def define(net: Definition, segment: Segment) -> None:
    """Add the segment's inputs, layers and outputs to an empty TensorRT network."""
    ports = segment.ports
    tensors = {
        name: net.add_input(name, TYPES[dtype_of(ports[name].dtype)], ports[name].shape)
        for name in segment.network.inputs
    }
    for node in segment.network.nodes:
        inputs = {role: tensors[value] for role, value in node.inputs.items() if value in tensors}
        if is_native(node.op):
            tensors[node.outputs[0]] = _NATIVE[type(node.op)](net, node.op, inputs)
        else:
            layer = net.add_plugin_v3(list(inputs.values()), [], _plugin(node, inputs, ports))
            tensors.update({value: layer.get_output(index) for index, value in enumerate(node.outputs)})
    for name in segment.network.outputs:
        tensors[name].name = name
        net.mark_output(tensors[name])


def _plugin(node: Node, passed: Operands, ports: Mapping[str, Port]) -> Any:
    assert isinstance(node.op, Plugin)
    resident = {role: value for role, value in node.inputs.items() if role not in passed}
    return adapter.create(node.op, adapter.Wiring({role: ports[x] for role, x in node.inputs.items()}, resident))


def build_plan(segment: Segment, profile: Profile) -> bytes:
    builder = trt.Builder(LOG)
    net = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    define(net, segment)
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # float32 means float32, as on the other engines
    config.max_aux_streams = 0
    shapes = builder.create_optimization_profile()
    for name in segment.network.inputs:
        if (port := segment.ports[name]).dynamic:
            shapes.set_shape(name, *(port.at(tokens).shape for tokens in profile))
    config.add_optimization_profile(shapes)
    plan = builder.build_serialized_network(net, config)
    if plan is None:
        raise LOG.failure(f"build a plan for {', '.join(type(node.op).__name__ for node in segment.network.nodes)}")
    return bytes(plan)
