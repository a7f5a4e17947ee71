"""Runs a graph's nodes in order."""

from __future__ import annotations

import functools
from collections import ChainMap, defaultdict
from collections.abc import Callable, Mapping

from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Plugin, Tensors
from tp_workers.backends.overlap import Apply, Overlapped, fold
from tp_workers.backends.peer import PeerAllReduce, over_peer_memory
from tp_workers.ir.graph import AllGather, AllReduce, Graph
from tp_workers.weights.loaders import Context

# Is called in place of the `Apply` that it gets, so it sees each plugin's inputs and outputs.
Observer = Callable[[Apply, Plugin, ForwardBatch, Tensors], tuple[Tensor, ...]]


class EagerProgram:
    """A program that hands each plugin to `apply`, which may return scratch memory after the outputs.

    Memory is freed one node late, because with PDL a kernel may start while the one before it still reads.
    """

    def __init__(
        self, graph: Graph, stored: Mapping[str, Tensor], context: Context, apply: Apply, fuse_norms: bool = True
    ) -> None:
        graph = over_peer_memory(graph, context, fuse_norms) if context.peer_buffers else fold(graph)
        self._graph, self._stored, self._apply = graph, stored, apply
        self._communicators = context.communicators
        last_use = {value: i for i, node in enumerate(graph.nodes) for value in (*node.inputs.values(), *node.outputs)}
        self._dead: dict[int, list[str]] = defaultdict(list)
        for node in graph.nodes:
            for value in set(node.outputs) - set(graph.outputs):
                self._dead[last_use[value] + 1].append(value)

    def __call__(self, batch: ForwardBatch, *inputs: Tensor, observer: Observer | None = None) -> tuple[Tensor, ...]:
        apply = functools.partial(observer, self._apply) if observer else self._apply
        made = dict(zip(self._graph.inputs, inputs, strict=True))
        values = ChainMap(made, self._stored)  # type: ignore[arg-type]
        for index, node in enumerate(self._graph.nodes):
            op, tensors = node.op, {role: values[value] for role, value in node.inputs.items()}
            results: tuple[Tensor, ...]
            if isinstance(op, AllReduce | AllGather):
                results = (self._collective(op, tensors["x"], batch.launcher.compile_only),)
            elif isinstance(op, Overlapped):
                results = (op(apply, self._communicators[op.group], batch, tensors),)
            elif isinstance(op, PeerAllReduce):
                results = op(apply, observer, batch, tensors)
            else:
                results = apply(op, batch, tensors)
            made.update(zip(node.outputs, results, strict=False))
            for value in self._dead.get(index, ()):
                del made[value]
        return tuple(made[value] for value in self._graph.outputs)

    def _collective(self, op: AllReduce | AllGather, x: Tensor, shape_only: bool) -> Tensor:
        communicator = self._communicators[op.group]
        if isinstance(op, AllReduce):
            return x if shape_only else communicator.all_reduce(x)
        return x.new_empty(len(x), sum(op.widths)) if shape_only else communicator.join_columns(x, op.widths)
