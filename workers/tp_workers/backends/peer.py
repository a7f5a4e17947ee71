"""A graph's all-reduces over peer memory, each in one kernel with the norm that follows it."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec.structs import replace
from torch import Tensor

from tp_plugins.all_reduce import PeerBuffers
from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Plugin, Tensors
from tp_plugins.norm import RmsNorm
from tp_workers.backends.overlap import Apply
from tp_workers.distributed import Communicator
from tp_workers.ir.graph import AllReduce, Graph, Node
from tp_workers.weights.loaders import Context

if TYPE_CHECKING:
    from tp_workers.backends.eager import Observer


@dataclass(frozen=True)
class PeerAllReduce:
    """Sums `x` over the ranks, and applies `norm` if there is one. A sum that does not fit goes through `nccl`."""

    buffers: PeerBuffers
    nccl: Communicator
    norm: RmsNorm | None

    def __call__(
        self, apply: Apply, observer: Observer | None, batch: ForwardBatch, inputs: Tensors
    ) -> tuple[Tensor, ...]:
        x, norm = inputs["x"], self.norm
        if not self.buffers.fits(x):
            if not batch.launcher.compile_only:
                self.nccl.all_reduce(x)
            return apply(norm, batch, inputs) if norm else (x,)
        if not norm:
            return (self.buffers.all_reduce(batch.launcher, x),)
        if not observer:
            return self.buffers.all_reduce_norm(batch, norm, inputs)

        def fused(plugin: Plugin, batch: ForwardBatch, summed: Tensors) -> tuple[Tensor, ...]:
            return self.buffers.all_reduce_norm(batch, norm, inputs)

        # The kernel check then compares the fused kernel with the norm's reference on NCCL's sum.
        return observer(fused, norm, batch, {**inputs, "x": self.nccl.all_reduce(x.clone())})


def over_peer_memory(graph: Graph, context: Context, fuse_norms: bool) -> Graph:
    """The graph with a `PeerAllReduce` for each `AllReduce`."""
    assert context.peer_buffers
    readers = Counter(value for node in graph.nodes for value in node.inputs.values())
    readers.update(graph.outputs)
    nodes: list[Node] = []
    pairs = itertools.zip_longest(graph.nodes, graph.nodes[1:])
    for node, after in pairs:
        if isinstance(node.op, AllReduce):
            nccl, norm = context.communicators[node.op.group], None
            private = fuse_norms and readers[node.outputs[0]] == 1
            if private and after and (norm := _norm_of(node.outputs[0], after)):
                node = replace(after, inputs=after.inputs | node.inputs)
                next(pairs)
            node = replace(node, op=PeerAllReduce(context.peer_buffers, nccl, norm))
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _norm_of(value: str, node: Node) -> RmsNorm | None:
    op = node.op
    return op if isinstance(op, RmsNorm) and op.groups == 1 and node.inputs["x"] == value else None
