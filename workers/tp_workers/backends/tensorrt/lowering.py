"""Turns a segment into a TensorRT plan."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Plugin, Tensors
from tp_plugins.gemm import Gemm
from tp_plugins.tensors import dtype_of
from tp_workers.backends.tensorrt import adapter, device, native
from tp_workers.backends.tensorrt.library import JUST_IN_TIME, LOG, TYPES, trt
from tp_workers.backends.tensorrt.native import NATIVE, Definition, SplitGemm, is_native
from tp_workers.backends.tensorrt.ports import Port, infer_ports
from tp_workers.ir.graph import Graph, Node
from tp_workers.protocol.messages import Toolchain


class Profile(NamedTuple):
    """The token counts that a plan accepts, and the one that it is tuned for."""

    least: int
    usual: int
    most: int


PROFILES = (Profile(1, 64, 256), Profile(257, 2048, 8192), Profile(8193, 16384, 65536))
# TensorRT-RTX finds faster kernels for a shape that is fixed. Deep GEMMs get such a plan at these token counts.
_FIXED_COUNTS = (64, 256, 8192)
_DEEP = 2048


@functools.cache
def toolchain() -> Toolchain:
    """Everything besides the graph that decides whether a plan can be used."""
    sources = b"".join(Path(file).read_bytes() for file in (adapter.__file__, __file__, native.__file__))
    return Toolchain(
        library=f"{trt.__name__} {trt.__version__}",
        card="any" if JUST_IN_TIME else device.card(),
        lowering=hashlib.sha256(sources).hexdigest()[:12],
    )


class Segment(Plugin, frozen=True):
    """Nodes that run as one plan.

    The weights of native layers are among the graph's inputs, so a plan holds no copy of them. The weights and
    caches of plugins are resident: they keep their names, and the adapter looks them up when it runs.
    """

    graph: Graph
    ports: dict[str, Port]
    split: bool = False  # whether the last node, a `Gemm`, becomes a `SplitGemm` for few tokens

    def __str__(self) -> str:
        return f"TensorRT's plan for {', '.join(type(node.op).__name__ for node in self.graph.nodes)}"

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        values = dict(inputs)
        for node in self.graph.nodes:
            assert isinstance(node.op, Plugin)
            results = node.op.reference(batch, {role: values[value] for role, value in node.inputs.items()})
            values.update(zip(node.outputs, results, strict=True))
        return tuple(values[value] for value in self.graph.outputs)

    def key(self, profile: Profile) -> str:
        """Names the plan. Whatever would make a plan stale changes its key."""
        return hashlib.sha256(msgspec.json.encode((self, profile, toolchain()))).hexdigest()[:32]

    def profile(self, rows: int) -> Profile:
        """That of the plan which computes this many rows."""
        last = self.graph.nodes[-1]
        deep = JUST_IN_TIME and type(last.op) is Gemm and self.ports[last.inputs["weight"]].shape[1] >= _DEEP
        if deep and rows in _FIXED_COUNTS:
            return Profile(rows, rows, rows)
        return next(profile for profile in PROFILES if rows <= profile.most)

    def tuned(self, profile: Profile) -> Segment:
        """What the plan for this profile computes."""
        graph, ports = self.graph, self.ports
        if self.split and profile.most <= PROFILES[0].most:
            *before, last = graph.nodes
            graph = replace(graph, nodes=(*before, replace(last, op=SplitGemm(4 if profile.usual <= 64 else 2))))
            ports = infer_ports(graph, ports)
        if profile.least == profile.most:
            ports = {name: Port.fixed(port.at(profile.most)) for name, port in ports.items()}
        return Segment(graph, ports)


def define(net: Definition, segment: Segment) -> None:
    """Add the segment's inputs, layers and outputs to an empty TensorRT graph."""
    ports = segment.ports
    tensors = {
        name: net.add_input(name, TYPES[dtype_of(ports[name].dtype)], ports[name].shape)
        for name in segment.graph.inputs
    }
    for node in segment.graph.nodes:
        inputs = {role: tensors[value] for role, value in node.inputs.items() if value in tensors}
        if is_native(node.op):
            tensors[node.outputs[0]] = NATIVE[type(node.op)](net, node.op, inputs)
        else:
            layer = net.add_plugin_v3(list(inputs.values()), [], _plugin(node, inputs, ports))
            if layer is None:
                raise LOG.failure(f"add a layer for {node.op}")
            tensors.update({value: layer.get_output(index) for index, value in enumerate(node.outputs)})
    for name in segment.graph.outputs:
        tensors[name].name = name
        net.mark_output(tensors[name])


def _plugin(node: Node, passed: Collection[str], ports: Mapping[str, Port]) -> Any:
    assert isinstance(node.op, Plugin)
    resident = {role: value for role, value in node.inputs.items() if role not in passed}
    return adapter.create(node.op, adapter.Wiring({role: ports[x] for role, x in node.inputs.items()}, resident))


def build_plan(segment: Segment, profile: Profile) -> bytes:
    builder = trt.Builder(LOG)
    net = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    define(net, segment.tuned(profile))
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # float32 means float32, as on the other backends
    config.max_aux_streams = 0
    shapes = builder.create_optimization_profile()
    for name in segment.graph.inputs:
        if (port := segment.ports[name]).dynamic:
            shapes.set_shape(name, *(port.at(tokens).shape for tokens in profile))
    config.add_optimization_profile(shapes)
    plan = builder.build_serialized_network(net, config)
    if plan is None:
        raise LOG.failure(f"build {segment}")
    return bytes(plan)
