"""From hidden states to this rank's logits, under each row's adapter."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tp_plugins.adapter_table import GENERAL, USUAL_RANK, AdapterTable, ModuleWeights
from tp_plugins.batch import ForwardBatch, Sequences
from tp_plugins.metadata import Limits, MetadataBuilder
from tp_plugins.soft_cap import SoftCap
from tp_plugins.tensors import to_device
from tp_workers.backends import Program
from tp_workers.protocol.messages import MAX_LOGITS_ROWS
from tp_workers.weights.sources import Range

RANK_LIMITS = (USUAL_RANK, GENERAL)  # few adapters change the head, so more would not repay their compilation


class RowLogits(NamedTuple):
    """This rank's part of the logits of some rows."""

    rows: list[int]
    values: Tensor
    widths: Sequence[int]  # of each rank's part


class Logits(NamedTuple):
    """This rank's part of the logits of some consecutive rows. Where a row is in `own`, that counts instead.

    Those are the rows whose adapter replaces rows of the LM head, or has another number of them.
    """

    first_row: int
    values: Tensor
    widths: Sequence[int]
    own: list[RowLogits]
    greedy: tuple[Tensor, ...] = ()  # `Sampler.greedy` of `values`, if a CUDA graph has run that too


class LMHead:
    """`plain` and `adapted` each give logits. Rows of which no adapter changes the head take the first.

    If their graphs end in a `SoftCap`, which is then `last_op`, they also give its input.
    """

    _metadata_builder_type = MetadataBuilder

    def __init__(
        self, plain: Program, adapted: Program, adapters: AdapterTable, vocabulary: Sequence[Range], rank: int,
        last_op: object = None,
    ) -> None:  # fmt: skip
        self.plain, self.adapted, self._adapters = plain, adapted, adapters
        self._soft_cap = last_op if isinstance(last_op, SoftCap) else None
        self._metadata_builder = self._metadata_builder_type(Limits(MAX_LOGITS_ROWS, MAX_LOGITS_ROWS), adapters)
        self._widths, self._rank = [len(ids) for ids in vocabulary], rank
        self.base_batch = self.batch([0])  # for kernels that read no adapter

    def batch(self, adapter_slots: Sequence[int]) -> ForwardBatch:
        """A batch of rows with these slots."""
        runs = [(adapter_slot, len(list(rows))) for adapter_slot, rows in itertools.groupby(adapter_slots)]
        query_lens, run_slots = [count for _, count in runs], [adapter_slot for adapter_slot, _ in runs]
        sequences = Sequences([0] * len(adapter_slots), query_lens, [0] * len(runs), run_slots, [[] for _ in runs])
        batch = self._metadata_builder.build(sequences)
        return batch if batch.rank_limit in RANK_LIMITS else dataclasses.replace(batch, rank_limit=GENERAL)

    def compute_logits(self, hidden: Tensor, sequences: Sequences, logits_indices: list[int]) -> Iterator[Logits]:
        """For the rows `logits_indices` of the batch's hidden states, MAX_LOGITS_ROWS at a time."""
        adapter_slots: list[int] = []  # of each row, if any adapter in the batch changes the head
        if self.changes_head(sequences.adapter_slots):
            adapter_slots = np.repeat(sequences.adapter_slots, sequences.query_lens)[logits_indices].tolist()
        if logits_indices == list(range(len(logits_indices))):
            hidden = hidden[: len(logits_indices)]
        else:
            hidden = hidden[to_device(logits_indices, torch.int64, hidden.device)]
        for first in range(0, len(logits_indices), MAX_LOGITS_ROWS):
            rows = slice(first, first + MAX_LOGITS_ROWS)
            yield self._logits(first, hidden[rows], adapter_slots[rows])

    def base_logits(self, hidden: Tensor) -> Logits:
        return self._logits(0, hidden, [])

    def changes_head(self, adapter_slots: Sequence[int]) -> bool:
        return not self._adapters.heads.keys().isdisjoint(adapter_slots)

    def _logits(self, first_row: int, hidden: Tensor, adapter_slots: list[int]) -> Logits:
        own_rows: dict[int, list[int]] = {}
        for row, adapter_slot in enumerate(adapter_slots):
            if _has_own_head(self._adapters.heads.get(adapter_slot)):
                own_rows.setdefault(adapter_slot, []).append(row)
        shared = [0 if adapter_slot in own_rows else adapter_slot for adapter_slot in adapter_slots]
        if self.changes_head(shared):
            outputs = self.adapted(self.batch(shared), hidden)
        else:
            outputs = self.plain(self.base_batch, hidden)
        values, uncapped = outputs[0], outputs[-1]
        own = [self._own_logits(self._adapters.heads[one], rows, hidden, uncapped) for one, rows in own_rows.items()]
        return Logits(first_row, values, self._widths, own)

    def _own_logits(self, weights: ModuleWeights, rows: list[int], hidden: Tensor, base: Tensor) -> RowLogits:
        """Such an adapter shares its GEMM with no other. The last rank has the ids that it adds."""
        widths = [*self._widths[:-1], self._widths[-1] + weights.added_ids]
        index = to_device(rows, torch.int64, hidden.device)
        hidden = hidden[index]
        if weights.weight is None:
            logits = functional.pad(base[index], (0, widths[self._rank] - base.shape[1]))
        else:
            logits = hidden @ weights.weight.T
        if weights.token_map is not None and weights.token_rows is not None:
            replaced = (hidden @ weights.token_rows.T)[:, weights.token_map - 1]
            logits = torch.where(weights.token_map > 0, replaced, logits)
        logits = logits.float()
        if weights.a is not None and weights.b is not None:
            logits += (hidden @ weights.a.T * weights.scale) @ weights.b.T
        if weights.gain is not None:
            logits *= weights.gain
        if weights.shift is not None:
            logits += weights.shift
        if self._soft_cap is not None:
            (logits,) = self._soft_cap.reference(self.base_batch, {"x": logits})
        return RowLogits(rows, logits, widths)


def _has_own_head(weights: ModuleWeights | None) -> bool:
    return weights is not None and (
        weights.weight is not None or weights.token_rows is not None or weights.added_ids != 0
    )
