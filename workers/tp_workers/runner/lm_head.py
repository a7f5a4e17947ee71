"""From hidden states to chosen tokens."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tp_plugins.adapter_table import ModuleWeights
from tp_plugins.batch import ForwardBatch, Sequences
from tp_plugins.contract import Plugin, Tensors
from tp_plugins.greedy import ArgmaxReduce, PartialArgmax
from tp_plugins.launcher import Launcher
from tp_plugins.metadata import Limits, MetadataBuilder
from tp_plugins.sampling import TopKTopPSample
from tp_plugins.tensors import to_device
from tp_workers.backends import Program
from tp_workers.distributed import Communicator
from tp_workers.protocol.messages import ROWS, ModelRunnerOutput, SamplingMetadata, SchedulerOutput
from tp_workers.runner.sampler import choose
from tp_workers.weights.sources import Range

_PART = 4096


@dataclass(frozen=True)
class TopLogprobs:
    counts: dict[int, int]  # by index in the step's rows
    ids: Tensor
    logprobs: Tensor


@dataclass(frozen=True)
class SamplerOutput:
    """A step's result on its way to the host. `read` may be called once `done` has happened."""

    ids: Tensor
    logprobs: Tensor
    top_logprobs: list[TopLogprobs]
    done: torch.cuda.Event | None

    def read(self) -> ModelRunnerOutput:
        if self.done:
            self.done.synchronize()
        top_logprobs = {
            index: dict(zip(ids[:count], logprobs[:count], strict=True))
            for part in self.top_logprobs
            for (index, count), ids, logprobs in zip(
                part.counts.items(), part.ids.tolist(), part.logprobs.tolist(), strict=True
            )
            if count
        }
        return ModelRunnerOutput(self.ids.tolist(), self.logprobs.tolist(), top_logprobs)


@dataclass(frozen=True)
class HeadPrograms:
    """Each gives this rank's logits. Batches in which no adapter changes the head take the plain one."""

    plain: Program
    adapted: Program


class LMHead:
    """Greedy rows exchange three numbers for each part of the vocabulary. Only the others gather their logits."""

    def __init__(
        self,
        programs: HeadPrograms,
        body: MetadataBuilder,
        communicator: Communicator,
        vocabulary: Sequence[Range],
        rank: int,
    ) -> None:
        self._programs, self._communicator, self._previous = programs, communicator, body.prev_sampled_token_ids
        self._metadata_builder = MetadataBuilder(Limits(ROWS, ROWS), body.adapters)
        self._widths, self._rank = [len(ids) for ids in vocabulary], rank
        self._summarise = PartialArgmax(vocabulary[rank].start, -(-max(self._widths) // _PART))
        self._device = body.prev_sampled_token_ids.device
        self._apply: Callable[[Plugin, ForwardBatch, Tensors], tuple[Tensor, ...]] = (
            (lambda plugin, *arguments: plugin.run(*arguments))
            if self._device.type == "cuda"
            else (lambda plugin, *arguments: plugin.reference(*arguments))
        )
        self._unadapted = self._plan([0])
        self._draw = functools.partial(self._apply, TopKTopPSample(), self._unadapted)

    def compile(self, compiler: Launcher, like: Tensor) -> None:
        """Ask for the sampler, and for the adapted head's kernels at any number of rows in few tiles or in many."""
        operands = {"logits": like.new_empty(1, 1).float(), "settings": like.new_empty(1, 4).double()}
        TopKTopPSample().run(dataclasses.replace(self._unadapted, launcher=compiler), operands)
        hidden = like.new_zeros(ROWS, like.shape[1])
        sizes = [ROWS >> halvings for halvings in range(ROWS.bit_length())]
        for rows, adapter_slots, general in itertools.product(sizes, (1, 2), (False, True)):
            batch = self._plan([row % adapter_slots for row in range(rows)])
            self._programs.adapted(dataclasses.replace(batch, general=general, launcher=compiler), hidden[:rows])

    def warm_up(self, like: Tensor) -> None:
        """Take every path once, at its largest."""
        hidden = like.new_zeros(ROWS, like.shape[1])
        self._programs.adapted(self._plan([0] * ROWS), hidden)
        choices = dict.fromkeys(range(ROWS), SamplingMetadata(temperature=1.0, top_p=0.5, top_logprobs=1))
        self(SchedulerOutput(Sequences([0] * ROWS, [ROWS], [0], [0], [[]]), list(range(ROWS)), choices), hidden).read()

    def __call__(self, step: SchedulerOutput, hidden: Tensor) -> SamplerOutput:
        adapter_slots: list[int] = []  # of each row, if any row's adapter changes the head
        if not self._metadata_builder.adapters.heads.keys().isdisjoint(step.sequences.adapter_slots):
            adapter_slots = np.repeat(step.sequences.adapter_slots, step.sequences.query_lens)[
                step.logits_indices
            ].tolist()
        if step.logits_indices == list(range(len(step.logits_indices))):
            hidden = hidden[: len(step.logits_indices)]
        else:
            hidden = hidden[to_device(step.logits_indices, torch.int64, self._device)]
        ids, logprobs, top_logprobs = [], [], []
        for first in range(0, len(step.logits_indices), ROWS):
            part, part_slots = hidden[first : first + ROWS], adapter_slots[first : first + ROWS]
            own = self._own_heads(part_slots)
            logits = self._logits(part, [0 if adapter_slot in own else adapter_slot for adapter_slot in part_slots])
            (summary,) = self._apply(self._summarise, self._unadapted, {"logits": logits})
            picked = self._apply(ArgmaxReduce(), self._unadapted, {"summaries": self._communicator.all_gather(summary)})
            choices = {index: one for index, one in step.sampling_metadata.items() if first <= index < first + ROWS}
            for adapter_slot, members in own.items():
                weights, rows = (
                    self._metadata_builder.adapters.heads[adapter_slot],
                    to_device(members, torch.int64, self._device),
                )
                widths = [*self._widths[:-1], self._widths[-1] + weights.added_ids]
                theirs = _own_logits(weights, part[rows], logits[rows], widths[self._rank])
                their_choices = {first + row: choices.pop(first + row, SamplingMetadata()) for row in members}
                top_logprobs += self._choose(theirs, widths, their_choices, rows, picked)
            if choices:
                rows = to_device([index - first for index in choices], torch.int64, self._device)
                top_logprobs += self._choose(logits[rows], self._widths, choices, rows, picked)
            ids.append(picked[0])
            logprobs.append(picked[1])
        all_ids, all_logprobs = _joined(ids, self._previous), _joined(logprobs, hidden)
        self._previous[: len(all_ids)] = all_ids[: len(self._previous)]
        picks = SamplerOutput(_to_host(all_ids), _to_host(all_logprobs), top_logprobs, self._event())
        if picks.done:
            picks.done.record()
        return picks

    def _event(self) -> torch.cuda.Event | None:
        return torch.cuda.Event() if self._device.type == "cuda" else None

    def _plan(self, adapter_slots: list[int]) -> ForwardBatch:
        runs = [(adapter_slot, len(list(rows))) for adapter_slot, rows in itertools.groupby(adapter_slots)]
        counts, zeros = [count for _, count in runs], [0] * len(runs)
        return self._metadata_builder.build(
            Sequences([0] * len(adapter_slots), counts, zeros, [s for s, _ in runs], [[] for _ in runs])
        )

    def _own_heads(self, adapter_slots: list[int]) -> dict[int, list[int]]:
        """The rows of each slot whose adapter replaces rows of the head, or has another number of them."""
        own: dict[int, list[int]] = {}
        for row, adapter_slot in enumerate(adapter_slots):
            if (weights := self._metadata_builder.adapters.heads.get(adapter_slot)) and (
                weights.weight is not None or weights.token_rows is not None or weights.added_ids
            ):
                own.setdefault(adapter_slot, []).append(row)
        return own

    def _logits(self, hidden: Tensor, adapter_slots: list[int]) -> Tensor:
        if not self._metadata_builder.adapters.heads.keys().isdisjoint(adapter_slots):
            return self._programs.adapted(self._plan(adapter_slots), hidden)[0]
        return self._programs.plain(self._unadapted, hidden)[0]

    def _choose(
        self,
        logits: Tensor,
        widths: Sequence[int],
        choices: Mapping[int, SamplingMetadata],
        rows: Tensor,
        picked: Sequence[Tensor],
    ) -> list[TopLogprobs]:
        """Overwrite the greedy picks of `rows`, which have these logits and choices."""
        whole = self._communicator.join_columns(logits, widths).float()
        ids = choose(whole, list(choices.values()), self._previous, self._draw)
        logprobs = whole.log_softmax(1)
        picked[0][rows], picked[1][rows] = ids.int(), logprobs.gather(1, ids[:, None])[:, 0]
        counts = {index: choice.top_logprobs for index, choice in choices.items()}
        if not any(counts.values()):
            return []
        top = logprobs.topk(min(max(counts.values()), whole.shape[1]), dim=1)
        return [TopLogprobs(counts, _to_host(top.indices), _to_host(top.values))]


def _own_logits(weights: ModuleWeights, hidden: Tensor, base: Tensor, width: int) -> Tensor:
    """This rank's `width` logits under an adapter with a head of its own, which shares no GEMM with any other."""
    logits = functional.pad(base, (0, width - base.shape[1])) if weights.weight is None else hidden @ weights.weight.T
    if weights.token_map is not None and weights.token_rows is not None:
        replaced = (hidden @ weights.token_rows.T)[:, weights.token_map - 1]
        logits = torch.where(weights.token_map > 0, replaced, logits)
    logits = logits.float()
    if weights.a is not None and weights.b is not None:
        logits += (hidden @ weights.a.T * weights.scale) @ weights.b.T
    if weights.gain is not None:
        logits *= weights.gain
    return logits if weights.shift is None else logits + weights.shift


def _joined(parts: list[Tensor], like: Tensor) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts) if parts else like.new_empty(0)


def _to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True)
