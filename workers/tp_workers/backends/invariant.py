"""The `cuda` backend under `batch_invariant`: the fused graph, through operators whose sums have a fixed order."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from msgspec.structs import asdict, replace
from torch import Tensor

from tp_plugins.attention import PagedAttention
from tp_plugins.contract import Plugin
from tp_plugins.epilogue import Epilogue
from tp_plugins.gemm import Gemm
from tp_plugins.invariant.attention import InvariantAttention
from tp_plugins.invariant.epilogue import InvariantEpilogue, InvariantRope
from tp_plugins.invariant.gemm import InvariantGemm
from tp_plugins.norm import RmsNorm
from tp_plugins.rope import Rope
from tp_workers.backends import Program
from tp_workers.backends.eager import EagerProgram
from tp_workers.ir.fusion import fuse
from tp_workers.ir.graph import Graph, Node
from tp_workers.weights.loaders import Context

_LINEAR_ROLES = ("x", "y", "bias")  # of an epilogue; the others are its tail's


def build(graph: Graph, stored: Mapping[str, Tensor], context: Context, split_k: bool) -> Program:
    """Norms keep their own kernels, because the order of a sum inside an epilogue may differ between its variants."""
    undeferred = tuple(
        replace(node, op=replace(node.op, deferrable=False)) if isinstance(node.op, RmsNorm) else node
        for node in graph.nodes
    )
    fused = fuse(replace(graph, nodes=undeferred))
    nodes = tuple(new for node in fused.nodes for new in _invariant_nodes(node, split_k))
    return EagerProgram(replace(fused, nodes=nodes), stored, context, Plugin.start, fuse_norms=False)


def _invariant_nodes(node: Node, split_k: bool) -> Iterator[Node]:
    match op := node.op:
        case Gemm():
            yield replace(node, op=InvariantGemm(partials=op.partials, split_k=split_k))
        case PagedAttention():
            yield replace(node, op=InvariantAttention(**asdict(op)))
        case Rope():
            yield replace(node, op=InvariantRope(**asdict(op)))
        case Epilogue(tail=Rope() as rope) if "q_norm" in node.inputs:
            linear = {role: value for role, value in node.inputs.items() if role in _LINEAR_ROLES}
            others = {role: value for role, value in node.inputs.items() if role not in _LINEAR_ROLES}
            y = f"{node.outputs[0]}.unrotated"
            yield Node(InvariantEpilogue(op.module, op.widths, op.dora), linear, (y,))
            yield Node(InvariantRope(**asdict(rope)), others | {"y": y}, node.outputs)
        case Epilogue():
            yield replace(node, op=InvariantEpilogue(**asdict(op)))
        case _:
            yield node
