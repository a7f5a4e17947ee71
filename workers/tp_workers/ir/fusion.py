"""Rewrites a graph for the GPU: each GEMM is followed by one epilogue in place of a chain of small nodes."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable

from msgspec.structs import replace

from tp_plugins.activation import ActAndMul, Gate
from tp_plugins.bias import Bias
from tp_plugins.contract import BaseGemm
from tp_plugins.dora import Dora
from tp_plugins.epilogue import Epilogue
from tp_plugins.gemm import Gemm
from tp_plugins.gemm.gated import GatedGemm
from tp_plugins.lora import Lora
from tp_plugins.norm import RmsNorm
from tp_plugins.norm.deferred import DeferredRmsNorm
from tp_plugins.qserve_gemm import QServeGemm
from tp_plugins.qserve_gemm.adapted import AdaptedQServeGemm
from tp_plugins.quantize import Quantize
from tp_plugins.rope import Rope
from tp_plugins.w4a16_gemm import W4A16Gemm
from tp_plugins.w4a16_gemm.adapted import AdaptedW4A16Gemm
from tp_workers.ir.graph import Graph, Node

# A rule gets two neighbours, of which the second alone reads the first's output. It returns what replaces them.
Rule = Callable[[Node, Node], list[Node] | None]
_UNQUANTIZED_INPUT = Gemm | W4A16Gemm


def _merged(op: Epilogue, first: Node, second: Node) -> list[Node]:
    return [Node(op, second.inputs | first.inputs, second.outputs)]


def _take_partials(first: Node, second: Node) -> list[Node] | None:
    if isinstance(first.op, BaseGemm) and isinstance(second.op, Epilogue) and second.inputs["y"] in first.outputs:
        return [replace(first, op=replace(first.op, partials=True)), second]
    return None


def _absorb_dora(first: Node, second: Node) -> list[Node] | None:
    op, dora = first.op, second.op
    if not isinstance(op, Epilogue) or not isinstance(dora, Dora) or op.dora or op.tail or "bias" in first.inputs:
        return None
    same_layer = (op.module, op.widths) == (dora.module, dora.widths)
    return _merged(replace(op, dora=True), first, second) if same_layer else None


def _absorb_bias(first: Node, second: Node) -> list[Node] | None:
    op = first.op
    if isinstance(op, Epilogue) and isinstance(second.op, Bias) and not op.tail and "bias" not in first.inputs:
        return _merged(op, first, second)
    return None


def _absorb_tail(first: Node, second: Node) -> list[Node] | None:
    op, tail = first.op, second.op
    if not isinstance(op, Epilogue) or not isinstance(tail, Rope | ActAndMul | Gate) or op.tail:
        return None
    if second.inputs["y"] not in first.outputs:
        return None
    sections = tail.widths if isinstance(tail, Rope) else op.widths[:1] * (1 if isinstance(tail, Gate) else 2)
    return _merged(replace(op, tail=tail), first, second) if op.widths == sections else None


def _bias_into_norm(first: Node, second: Node) -> list[Node] | None:
    if not isinstance(first.op, Bias) or not isinstance(second.op, RmsNorm) or "bias" in second.inputs:
        return None
    if second.inputs["x"] not in first.outputs:
        return None
    return [replace(second, inputs=second.inputs | {"x": first.inputs["y"], "bias": first.inputs["bias"]})]


def _quantize_in_activation(first: Node, second: Node) -> list[Node] | None:
    if not isinstance(first.op, ActAndMul) or not isinstance(second.op, Quantize) or second.op.gated:
        return None
    op = replace(second.op, gated=first.op.activation)
    return [Node(op, second.inputs | {"x": first.inputs["y"]}, second.outputs)]


def _quantize_in_norm(first: Node, second: Node) -> list[Node] | None:
    norm, op = first.op, second.op
    if not isinstance(norm, RmsNorm) or not isinstance(op, Quantize) or norm.quantize or op.offset or op.gated:
        return None
    if second.inputs["x"] != first.outputs[0] or len(first.outputs) != 2 or norm.groups > 1:
        return None
    return [Node(replace(norm, quantize=op), second.inputs | first.inputs, first.outputs + second.outputs)]


def _gate_in_gemm(first: Node, second: Node) -> list[Node] | None:
    gemm, op = first.op, second.op
    if not isinstance(gemm, Gemm) or not isinstance(op, Epilogue | ActAndMul) or "bias" in second.inputs:
        return None
    if isinstance(op, Epilogue) and not (isinstance(op.tail, ActAndMul) and second.inputs["x"] == first.inputs["x"]):
        return None
    if second.inputs["y"] not in first.outputs:
        return None
    others = {role: value for role, value in second.inputs.items() if role != "y"}
    return [Node(GatedGemm(gemm, op), first.inputs | others, second.outputs)]


RULES: tuple[Rule, ...] = (
    _take_partials,
    _absorb_dora,
    _absorb_bias,
    _absorb_tail,
    _bias_into_norm,
    _quantize_in_activation,
)


def fuse(graph: Graph) -> Graph:
    readers = _count_readers(graph)
    nodes: list[Node] = []
    for node in graph.nodes:
        if isinstance(node.op, Lora):
            node = replace(node, op=Epilogue(node.op.module, node.op.widths, dora=False))
        _append(nodes, node, RULES, readers)
        if len(nodes) > 1:  # this rule keeps the first node's outputs, so they may have other readers
            nodes[-2:] = _quantize_in_norm(nodes[-2], nodes[-1]) or nodes[-2:]
    return replace(graph, nodes=tuple(_join_4bit_layers(_defer_norms(nodes, graph.outputs))))


def join_gated_gemms(graph: Graph) -> Graph:
    """A further step after `fuse`, for an engine that has no GEMM of its own."""
    readers = _count_readers(graph)
    nodes: list[Node] = []
    for node in graph.nodes:
        _append(nodes, node, (_gate_in_gemm,), readers)
    return replace(graph, nodes=tuple(nodes))


def _count_readers(graph: Graph) -> Counter[str]:
    return Counter([*graph.outputs, *(value for node in graph.nodes for value in node.inputs.values())])


def _append(nodes: list[Node], node: Node, rules: tuple[Rule, ...], readers: Counter[str]) -> None:
    """The first rule that applies rewrites it and the node before it."""
    nodes.append(node)
    if len(nodes) > 1 and readers[value := nodes[-2].outputs[0]] == 1 and value in node.inputs.values():
        nodes[-2:] = next(filter(None, (rule(*nodes[-2:]) for rule in rules)), nodes[-2:])


def _defer_norms(nodes: list[Node], outputs: tuple[str, ...]) -> list[Node]:
    """A norm between an epilogue and linear layers becomes the tail of the first, and a factor in the others'."""
    readers: dict[str, list[Node]] = defaultdict(list)
    for node in nodes:
        for value in node.inputs.values():
            readers[value].append(node)

    def is_linear_in(node: Node, x: str) -> bool:
        if [role for role, value in node.inputs.items() if value == x] != ["x"]:
            return False
        if isinstance(node.op, _UNQUANTIZED_INPUT):  # with `partials`, an epilogue alone reads it
            return node.op.partials and readers[node.outputs[0]][0].inputs["x"] == x
        return isinstance(node.op, Epilogue) and any(node.inputs["y"] in gemm.outputs for gemm in readers[x])

    result: list[Node] = []
    mean_squares: dict[str, str] = {}  # by the value that still lacks the division
    for node in nodes:
        if isinstance(node.op, Epilogue) and node.inputs["x"] in mean_squares:
            node = replace(node, inputs=node.inputs | {"x_squares": mean_squares[node.inputs["x"]]})
        if isinstance(node.op, RmsNorm) and result and (merged := _as_tail(result[-1], node)):
            y, normed = node.inputs["x"], node.outputs[0]
            private = len(readers[y]) == 1 and {y, normed}.isdisjoint(outputs)
            if private and all(is_linear_in(reader, normed) for reader in readers[normed]):
                mean_squares[normed], result[-1] = merged.outputs[2], merged
                continue
        result.append(node)
    return result


def _as_tail(first: Node, second: Node) -> Node | None:
    op, norm = first.op, second.op
    assert isinstance(norm, RmsNorm)
    if not isinstance(op, Epilogue) or op.tail or len(op.widths) > 1 or second.inputs["x"] not in first.outputs:
        return None
    if not norm.deferrable or norm.quantize or norm.groups > 1 or second.inputs.keys() != {"x", "weight", "residual"}:
        return None
    op = replace(op, tail=DeferredRmsNorm(norm.module, norm.eps, norm.offset, norm.scale))
    return Node(op, second.inputs | first.inputs, (*second.outputs, f"{second.outputs[0]}.mean_squares"))


def _join_4bit_layers(nodes: list[Node]) -> list[Node]:
    """This comes last, since it needs finished epilogues. `partials` says that only the next node reads a GEMM."""
    joined: list[Node] = []
    for node in nodes:
        if joined and isinstance(gemm := joined[-1].op, QServeGemm) and gemm.partials:
            assert isinstance(node.op, Epilogue)
            operands = {"codes" if role == "x" else role: value for role, value in joined.pop().inputs.items()}
            others = {role: value for role, value in node.inputs.items() if role != "y"}
            node = Node(AdaptedQServeGemm(gemm, node.op), operands | others, node.outputs)
        elif joined and isinstance(gemm := joined[-1].op, W4A16Gemm) and gemm.partials:
            assert isinstance(node.op, Epilogue)
            others = {role: value for role, value in node.inputs.items() if role != "y"}
            node = Node(AdaptedW4A16Gemm(gemm, node.op), joined.pop().inputs | others, node.outputs)
        joined.append(node)
    places = [index for index, node in enumerate(joined) if isinstance(node.op, AdaptedW4A16Gemm)]
    for index, following in itertools.pairwise(places):
        ahead = {"next_qweight": joined[following].inputs["qweight"]}
        joined[index] = replace(joined[index], inputs=joined[index].inputs | ahead)
    return joined
