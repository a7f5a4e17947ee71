"""Divides a fused graph into the parts that TensorRT runs and the nodes between them."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from tp_plugins.contract import BaseGemm, Plugin
from tp_plugins.tensors import dtype_of
from tp_workers.backends.tensorrt.library import TYPES
from tp_workers.backends.tensorrt.lowering import Segment
from tp_workers.backends.tensorrt.native import SplitGemm, is_native
from tp_workers.backends.tensorrt.ports import Port, infer_ports
from tp_workers.ir.graph import Graph, Node


def cut(graph: Graph, given: Mapping[str, Port], plugin_layers: bool) -> Graph:
    """The graph with each run of nodes that TensorRT can hold replaced by one `Segment`.

    `given` has the ports of the inputs, weights and caches. Collectives always stay outside.
    """
    summed = {node.outputs for node in graph.nodes if isinstance(node.op, BaseGemm) and node.op.partials}
    graph = without_partials(graph, plugin_layers)
    ports = infer_ports(graph, given)
    stored = set(given) - set(graph.inputs)
    readers = Counter(value for node in graph.nodes for value in node.inputs.values())
    readers.update(graph.outputs)

    def fits(node: Node) -> bool:
        if is_native(node.op):
            return True
        passed = [value for value in node.inputs.values() if value not in stored]
        described = all(value in ports and dtype_of(ports[value].dtype) in TYPES for value in (*passed, *node.outputs))
        return plugin_layers and isinstance(node.op, Plugin) and bool(passed) and described

    nodes: list[Node] = []
    for inside, group in itertools.groupby(graph.nodes, fits):
        run = list(group)
        split = inside and not plugin_layers and run[-1].outputs in summed
        split = split and SplitGemm.pays(*ports[run[-1].inputs["weight"]].shape)
        nodes += [_segment(run, ports, stored, readers, split)] if inside else run
    return replace(graph, nodes=tuple(nodes))


def without_partials(graph: Graph, plugin_layers: bool) -> Graph:
    """Split-K's partial sums change their shape with the token count, which a plan cannot follow."""

    def whole(node: Node) -> Node:
        if isinstance(node.op, BaseGemm) and (plugin_layers or is_native(node.op)):
            return replace(node, op=replace(node.op, partials=False))
        return node

    return replace(graph, nodes=tuple(map(whole, graph.nodes)))


def _segment(
    nodes: Sequence[Node], ports: Mapping[str, Port], stored: set[str], readers: Counter[str], split: bool
) -> Node:
    """Values are renamed by position, so that layers of one shape give equal segments and share a plan."""
    made = [value for node in nodes for value in node.outputs]
    read = Counter(value for node in nodes for value in node.inputs.values())
    native = {value for node in nodes if is_native(node.op) for value in node.inputs.values()}
    inputs = [value for value in read if value not in made and (value not in stored or value in native)]
    resident = [value for value in read if value not in made and value not in inputs]
    outputs = [value for value in made if readers[value] > read[value]]
    names = {value: f"v{index}" for index, value in enumerate((*inputs, *made))} | {value: value for value in resident}
    inner = Graph(
        tuple(names[value] for value in inputs),
        tuple(
            Node(node.op, {role: names[x] for role, x in node.inputs.items()}, tuple(names[y] for y in node.outputs))
            for node in nodes
        ),
        tuple(names[value] for value in outputs),
    )
    segment = Segment(inner, {names[value]: ports[value] for value in names}, split)
    return Node(segment, {names[value]: value for value in (*inputs, *resident)}, tuple(outputs))  # type: ignore[arg-type]
