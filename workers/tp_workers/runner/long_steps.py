"""Steps with long prompts, where work that nobody reads is worth leaving out."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from tp_plugins.batch import ForwardBatch, Sequences
from tp_plugins.metadata import Capacity, MetadataBuilder
from tp_plugins.tensors import to_device
from tp_workers.backends import Program
from tp_workers.ir.graph import Graph, without_adapters


def cut_after_last_attention(graph: Graph) -> tuple[Graph, Graph]:
    """Or after the last recurrent layer, if that is later. In the second part no token sees another."""
    cut = 1 + max(index for index, node in enumerate(graph.nodes) if hasattr(node.op, "cache"))
    front, back = graph.nodes[:cut], graph.nodes[cut:]
    read = {value for node in back for value in node.inputs.values()}
    made = (*graph.inputs, *(value for node in front for value in node.outputs))
    crossing = tuple(value for value in made if value in read)
    return Graph(graph.inputs, front, crossing), Graph(crossing, back, graph.outputs)


class LongSteps:
    """Runs the rest of the last layer on the wanted rows alone, and a batch with no adapter without their nodes.

    `capacities` are those of decode steps, in rising order, whose kernels have been compiled.
    """

    def __init__(
        self,
        body: Graph,
        build: Callable[[Graph], Program],
        metadata_builder: MetadataBuilder,
        capacities: Sequence[Capacity],
    ) -> None:
        front, back = cut_after_last_attention(body)
        self.fronts, self._back = (build(without_adapters(front)), build(front)), build(back)
        self._metadata_builder, self._capacities = metadata_builder, capacities

    def __call__(self, sequences: Sequences, rows: Sequence[int]) -> Tensor:
        """Hidden states [tokens, width], of which only `rows` are sure to be set."""
        batch = self._metadata_builder.build(sequences)
        crossing = self.fronts[any(sequences.adapter_slots)](batch, batch.tokens)
        wanted = sorted(rows) or [0]
        index = bisect.bisect_left(self._capacities, len(wanted), key=lambda capacity: capacity.tokens)
        if index == len(self._capacities):
            return self._back(batch, *crossing)[0]
        few = self._plan(
            np.repeat(sequences.adapter_slots, sequences.query_lens)[wanted].tolist(), self._capacities[index]
        )
        picked = to_device(wanted + [0] * (len(few.tokens) - len(wanted)), torch.int64, batch.tokens.device)
        (result,) = self._back(few, *(value[picked] for value in crossing))
        hidden = result.new_empty(len(sequences.tokens), result.shape[1])
        hidden[picked[: len(wanted)]] = result[: len(wanted)]
        return hidden

    def _plan(self, adapter_slots: list[int], capacity: Capacity) -> ForwardBatch:
        count = len(adapter_slots)
        return self._metadata_builder.build(
            Sequences([0] * count, [1] * count, [0] * count, adapter_slots, [[]] * count), capacity
        )
