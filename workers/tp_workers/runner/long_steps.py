"""Steps with long prompts, where work that nobody reads is worth leaving out."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tp_plugins.attention import PagedAttention
from tp_plugins.batch import Sequences
from tp_plugins.cache import block_tables_at
from tp_plugins.gated_delta import GatedDeltaNet
from tp_plugins.metadata import Capacity, MetadataBuilder
from tp_plugins.tensors import to_device
from tp_workers.backends import Program
from tp_workers.ir.graph import Graph, without_adapters


def cut_after_last_cache_write(graph: Graph) -> tuple[Graph, Graph]:
    """Before the last attention with a cache of its own, which RoPE has filled, or after the last recurrent layer.

    Later layers can only share KV that is complete by then, so in the second part no row needs another to run.
    """
    written: dict[int, int] = {}  # by cache, the number of nodes after which it is
    for index, node in enumerate(graph.nodes):
        if isinstance(node.op, PagedAttention | GatedDeltaNet):
            written.setdefault(node.op.cache, index + isinstance(node.op, GatedDeltaNet))
    cut = max(written.values())
    front, back = graph.nodes[:cut], graph.nodes[cut:]
    read = {value for node in back for value in node.inputs.values()}
    made = (*graph.inputs, *(value for node in front for value in node.outputs))
    crossing = tuple(value for value in made if value in read)
    return Graph(graph.inputs, front, crossing), Graph(crossing, back, graph.outputs)


class LongSteps:
    """Runs what follows the cut on the wanted rows alone, and a batch with no adapter without their nodes.

    `capacities` are those of decode steps, in rising order, whose kernels have been compiled.
    """

    def __init__(
        self,
        body: Graph,
        build: Callable[[Graph], Program],
        metadata_builder: MetadataBuilder,
        capacities: Sequence[Capacity],
    ) -> None:
        front, back = cut_after_last_cache_write(body)
        self.fronts, self._back = (build(without_adapters(front)), build(front)), build(back)
        self._back_attends = any(isinstance(node.op, PagedAttention) for node in back.nodes)
        self._metadata_builder, self._capacities = metadata_builder, capacities

    def __call__(self, sequences: Sequences, rows: Sequence[int]) -> Tensor:
        """Hidden states [tokens, width], of which only `rows` are sure to be set."""
        batch = self._metadata_builder.build(sequences)
        crossing = self.fronts[any(sequences.adapter_slots)](batch, batch.tokens)
        wanted = sorted(rows) or [0]
        index = bisect.bisect_left(self._capacities, len(wanted), key=lambda capacity: capacity.tokens)
        if index == len(self._capacities):
            return self._back(batch, *crossing)[0]
        capacity = self._capacities[index]
        picked = to_device(wanted + [0] * (capacity.tokens - len(wanted)), torch.int64, batch.tokens.device)
        inputs = [value[picked] for value in crossing]  # before the next batch overwrites this one's tokens
        (result,) = self._back(self._metadata_builder.build(self._alone(sequences, wanted), capacity), *inputs)
        hidden = result.new_empty(len(sequences.tokens), result.shape[1])
        hidden[picked[: len(wanted)]] = result[: len(wanted)]
        return hidden

    def _alone(self, sequences: Sequences, rows: Sequence[int]) -> Sequences:
        """Each of these rows as a sequence that decodes."""
        starts, firsts = sequences.num_computed_tokens, [0, *itertools.accumulate(sequences.query_lens)]
        owners = [bisect.bisect_right(firsts, row) - 1 for row in rows]
        positions = [starts[owner] + row - firsts[owner] for row, owner in zip(rows, owners, strict=True)]
        groups = self._metadata_builder.limits.groups if self._back_attends else ()
        tables = block_tables_at(groups, sequences, owners, positions)
        tokens, adapter_slots = [sequences.tokens[row] for row in rows], [sequences.adapter_slots[at] for at in owners]
        return Sequences(tokens, [1] * len(rows), positions, adapter_slots, tables or [[]] * len(rows))
