"""A row-parallel layer in chunks of tokens: a chunk's all-reduce runs on a second stream beside the next's GEMM."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from msgspec.structs import replace
from torch import Tensor

from tp_plugins.batch import ForwardBatch, Sequences
from tp_plugins.contract import BaseGemm, Plugin, Tensors
from tp_plugins.dora import Dora
from tp_plugins.epilogue import Epilogue
from tp_plugins.errors import ConfigError
from tp_plugins.lora import Lora
from tp_workers.distributed import Communicator, Group
from tp_workers.ir.graph import AllReduce, Graph, Node

_CHUNKS = 4
_MIN_TOKENS = 128  # in a chunk, since each reads the weight again
_PER_TOKEN = ("x", "act_scales")

Apply = Callable[[Plugin, ForwardBatch, Tensors], tuple[Tensor, ...]]


@dataclass(frozen=True)
class Overlapped:
    """A GEMM, its adapters and the all-reduce. Its inputs' roles are the names of the values that `nodes` read."""

    nodes: tuple[Node, ...]
    group: Group

    def __call__(self, apply: Apply, communicator: Communicator, batch: ForwardBatch, inputs: Tensors) -> Tensor:
        tokens = len(inputs[self.nodes[0].inputs["x"]])
        size = -(-tokens // (16 * max(1, min(_CHUNKS, tokens // _MIN_TOKENS)))) * 16
        if size >= tokens:
            y = self._run(apply, batch, inputs, slice(None))
            return y if batch.launcher.compile_only else communicator.all_reduce(y)
        parts: list[Tensor] = []  # alive until the second stream has finished with them
        for start in range(0, tokens, size):
            rows = slice(start, min(start + size, tokens))
            parts.append(self._run(apply, _slice_batch(batch, rows), inputs, rows))
            if start == 0:
                result = parts[0].new_empty(tokens, parts[0].shape[1])
            if not batch.launcher.compile_only:
                with _on_second_stream(result.device):
                    result[rows] = communicator.all_reduce(parts[-1])
        if result.is_cuda and not batch.launcher.compile_only:
            torch.cuda.current_stream().wait_stream(_second_stream(result.device))
        return result

    def _run(self, apply: Apply, batch: ForwardBatch, inputs: Tensors, rows: slice) -> Tensor:
        made: dict[str, Tensor] = {}
        for node in self.nodes:
            tensors = {
                role: made[value] if value in made else inputs[value][rows if role in _PER_TOKEN else slice(None)]
                for role, value in node.inputs.items()
            }
            assert isinstance(node.op, Plugin)
            made[node.outputs[0]] = y = apply(node.op, batch, tensors)[0]
        return y


def fold(graph: Graph) -> Graph:
    """The graph with each overlapped all-reduce and the layer before it as one node."""
    nodes: list[Node] = []
    for node in graph.nodes:
        if isinstance(node.op, AllReduce) and node.op.overlapped:
            layer = [nodes.pop()]
            while isinstance(layer[0].op, Lora | Dora | Epilogue):
                layer.insert(0, nodes.pop())
            if not isinstance(layer[0].op, BaseGemm):
                raise ConfigError("the overlapped FP8 route cannot run inside a TensorRT plan; use the cuda engine")
            made = {value for part in layer for value in part.outputs}
            inputs = {value: value for part in layer for value in part.inputs.values() if value not in made}
            node = Node(Overlapped(tuple(layer), node.op.group), inputs, node.outputs)  # type: ignore[arg-type]
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _slice_batch(batch: ForwardBatch, rows: slice) -> ForwardBatch:
    """The batch as a linear layer sees some of its rows. The work lists are cut on the device, for CUDA graphs."""
    counts = [
        max(0, min(span.rows.stop, rows.stop) - max(span.rows.start, rows.start)) for span in batch.sequences.spans()
    ]
    whole = batch.sequences
    tiles, shrinks = batch.tiles.clone(), batch.shrinks.clone()
    for items in (tiles, shrinks[1:]):
        items[:, 1] += items[:, 0]
        items[:, :2] = items[:, :2].clamp(rows.start, rows.stop) - rows.start
        items[:, 1] -= items[:, 0]
    return dataclasses.replace(
        batch,
        sequences=Sequences(
            whole.tokens[rows], counts, whole.num_computed_tokens, whole.adapter_slots, whole.block_tables
        ),
        launcher=dataclasses.replace(
            batch.launcher, pdl=False
        ),  # a chunk of padding has no thread block that would wait
        tiles=tiles,
        shrinks=shrinks,
        adapter_slots=batch.adapter_slots[rows],
    )


@functools.cache
def _second_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


@contextlib.contextmanager
def _on_second_stream(device: torch.device) -> Iterator[None]:
    """Run on the second stream, after all that the current one holds."""
    if device.type != "cuda":
        yield
        return
    _second_stream(device).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(_second_stream(device)):
        yield
