"""The model runners of `batch_invariant=True`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from tp_plugins.batch import BLOCK_SIZE, Sequences, first_visible_block
from tp_plugins.invariant.metadata import InvariantMetadataBuilder
from tp_plugins.metadata import Capacity
from tp_workers.backends import Program, invariant
from tp_workers.distributed.ordered import OrderedSum
from tp_workers.ir.graph import Graph
from tp_workers.protocol.messages import Forward, LoadModel
from tp_workers.runner.invariant.check import InvarianceCheck
from tp_workers.runner.invariant.sampler import InvariantLMHead, InvariantSampler
from tp_workers.runner.kernel_check import Comparison
from tp_workers.runner.lm_head import Logits
from tp_workers.runner.model_runner import ModelRunner
from tp_workers.weights.loaders import Context


class _InvariantRunner(ModelRunner):
    _lm_head_type, _sampler_type = InvariantLMHead, InvariantSampler

    def __init__(self, config: LoadModel, rank: int, context: Context, progress: Callable[[int], None]) -> None:
        ordered = {group: OrderedSum(inner) for group, inner in context.communicators.items()}
        super().__init__(config, rank, dataclasses.replace(context, communicators=ordered), progress)
        self._long_steps = None  # its graph without adapters fuses differently, and so rounds differently


class InvariantGpuRunner(_InvariantRunner):
    _metadata_builder_type = InvariantMetadataBuilder

    def check_kernels(self, capacities: Sequence[Capacity]) -> list[Comparison]:
        """Also raises `ConfigError` if a token's result depends on its batch."""
        comparisons = super().check_kernels(capacities)
        self.check_invariance(capacities)
        return comparisons

    def check_invariance(self, capacities: Sequence[Capacity]) -> None:
        check = InvarianceCheck(self._config, self._stored, self._metadata_builder)
        check.verify(self._body, capacities, self._lm_head)

    def _build(self, graph: Graph, context: Context) -> Program:
        """The plain head has no epilogue to sum splits, and the adapted head must agree with it."""
        return invariant.build(graph, self._stored, context, split_k=graph is self._config.shard.graphs["body"])


class InvariantCpuRunner(_InvariantRunner):
    """PyTorch picks its CPU kernels by shape, so each token runs alone, exactly as if it were decoded."""

    def _hidden_states(self, forward: Forward) -> Tensor:
        sequences = forward.sequences
        tokens = [
            (span.start + row - span.rows.start, row, index)
            for index, span in enumerate(sequences.spans())
            for row in range(span.rows.start, span.rows.stop)
        ]
        hidden = {}
        for position, row, index in sorted(tokens):  # a sequence may read blocks that another fills in this step
            batch = self._metadata_builder.build(self._alone(sequences, index, row, position))
            hidden[row] = self._body(batch, batch.tokens)[0]
        return torch.cat([hidden[row] for row in range(len(tokens))])

    def _logits(self, forward: Forward, hidden: Tensor) -> Iterable[Logits]:
        for place, row in enumerate(forward.logits_indices):
            (logits,) = self._lm_head.compute_logits(hidden, forward.sequences, [row])
            yield logits._replace(first_row=place)

    def _alone(self, sequences: Sequences, index: int, row: int, position: int) -> Sequences:
        tables = []
        for number, group in enumerate(self._config.limits.groups):
            table = sequences.block_tables[number * len(sequences.query_lens) + index]
            freed = first_visible_block(sequences.num_computed_tokens[index], group.window)
            first, stop = first_visible_block(position, group.window) - freed, position // BLOCK_SIZE + 1 - freed
            tables.append(table[first * group.width : stop * group.width])
        return Sequences([sequences.tokens[row]], [1], [position], [sequences.adapter_slots[index]], tables)


RUNNERS = {"cuda": InvariantGpuRunner, "cpu": InvariantCpuRunner}
