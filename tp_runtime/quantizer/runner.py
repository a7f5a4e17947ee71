"""Runs a model over some text a layer at a time, so that the device never holds more than one layer's weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tp_plugins.adapter_table import AdapterTable
from tp_plugins.batch import BLOCK_SIZE, ForwardBatch, Sequences
from tp_plugins.contract import BaseGemm, Plugin
from tp_plugins.metadata import Limits, MetadataBuilder
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.loader.executor_config import describe_shards
from tp_runtime.logger import progress_bar
from tp_runtime.options import Options
from tp_workers.ir.graph import AdapterTarget, Graph, without_adapters
from tp_workers.weights.loaders import Context
from tp_workers.weights.sources import Files

Windows = Sequence[Sequence[int]]
# Gets a GEMM's modules, their stacked weight and its input in each window. Returns the weight to go on with.
Visitor = Callable[[Sequence[AdapterTarget], Tensor, Sequence[Tensor]], Tensor]


class LayerwiseRunner:
    """The whole model on one device, through the plugins' references. Each window is a sequence of its own."""

    def __init__(self, checkpoint: Checkpoint, options: Options, device: torch.device, windows: Windows) -> None:
        (self._shard,) = describe_shards(checkpoint, options, device.type)
        self._context, self._windows, self._progress = Context(device, Files(), {}), windows, options.progress
        table = AdapterTable(0, len(self._shard.targets), 16, device)
        self._batches = [_batch(window, table) for window in windows]

    def hidden_states(self, description: str, visit: Visitor | None = None) -> list[Tensor]:
        """The last layer's output for each window."""
        body = without_adapters(self._shard.graphs["body"])
        with progress_bar(description, len(body.nodes), self._progress) as advance:
            return self._run(body, [batch.tokens for batch in self._batches], advance, visit)

    def perplexity(self, description: str) -> float:
        """Of every token after each window's first."""
        hidden, head = self.hidden_states(description), self._shard.graphs["head"]
        total = 0.0
        for states, batch in zip(hidden, self._batches, strict=True):
            (logits,) = self._run(head, [states[:-1]], lambda amount: None, None)
            total += torch.nn.functional.cross_entropy(logits.float(), batch.tokens[1:].long(), reduction="sum").item()
        return math.exp(min(total / sum(len(window) - 1 for window in self._windows), 700))

    def _run(
        self, graph: Graph, given: list[Tensor], advance: Callable[[float], None], visit: Visitor | None
    ) -> list[Tensor]:
        values, batches = {graph.inputs[0]: given}, self._batches[: len(given)]
        last_use = {value: index for index, node in enumerate(graph.nodes) for value in node.inputs.values()}
        for index, node in enumerate(graph.nodes):
            assert isinstance(node.op, Plugin)
            for value in node.inputs.values():
                if value not in values:
                    values |= self._load(value, batches)
            if visit and isinstance(node.op, BaseGemm):
                name = node.inputs["weight"]
                targets = [target for target in self._shard.targets if target.weights.get("weight") == name]
                values[name] = [visit(targets, values[name][0], values[node.inputs["x"]])] * len(batches)
            results = [
                node.op.reference(batch, {role: values[value][number] for role, value in node.inputs.items()})
                for number, batch in enumerate(batches)
            ]
            values.update(zip(node.outputs, map(list, zip(*results, strict=True)), strict=True))
            values = {v: x for v, x in values.items() if last_use.get(v, -1) > index or v in graph.outputs}
            advance(1)
        return values[graph.outputs[0]]

    def _load(self, value: str, batches: Sequence[ForwardBatch]) -> dict[str, list[Tensor]]:
        """A cache for each window, or the tensors of the value's loader."""
        if block := self._shard.cache_tensors().get(value):
            shapes = [(len(batch.sequences.block_tables[0]), *block.shape) for batch in batches]
            return {value: [torch.empty(shape, dtype=block.dtype, device=self._context.device) for shape in shapes]}
        name = value.rpartition(":")[0]
        tensors = self._shard.weights[name].load(self._context)
        return {f"{name}:{role}": [tensor] * len(batches) for role, tensor in tensors.items()}


def _batch(window: Sequence[int], table: AdapterTable) -> ForwardBatch:
    blocks = list(range(-(-len(window) // BLOCK_SIZE)))
    metadata_builder = MetadataBuilder(Limits(len(window), 1, len(blocks)), table)
    return metadata_builder.build(Sequences(list(window), [len(window)], [0], [0], [blocks]))
