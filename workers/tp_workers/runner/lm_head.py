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
from tp_plugins.batch import Batch, Sequences
from tp_plugins.contract import Plugin, Tensors
from tp_plugins.greedy import Pick, Summarise
from tp_plugins.launcher import Launcher
from tp_plugins.metadata import Limits, Planner
from tp_plugins.sampling import Draw
from tp_plugins.tensors import to_device
from tp_workers.backends import Program
from tp_workers.distributed import Communicator
from tp_workers.protocol.messages import ROWS, Choice, Sampled, Step
from tp_workers.runner.sampler import choose
from tp_workers.weights.sources import Range

_PART = 4096


@dataclass(frozen=True)
class Alternatives:
    counts: dict[int, int]  # by index in the step's rows
    ids: Tensor
    logprobs: Tensor


@dataclass(frozen=True)
class Picks:
    """A step's result on its way to the host. `read` may be called once `done` has happened."""

    ids: Tensor
    logprobs: Tensor
    alternatives: list[Alternatives]
    done: torch.cuda.Event | None

    def read(self) -> Sampled:
        if self.done:
            self.done.synchronize()
        alternatives = {
            index: dict(zip(ids[:count], logprobs[:count], strict=True))
            for part in self.alternatives
            for (index, count), ids, logprobs in zip(
                part.counts.items(), part.ids.tolist(), part.logprobs.tolist(), strict=True
            )
            if count
        }
        return Sampled(self.ids.tolist(), self.logprobs.tolist(), alternatives)


@dataclass(frozen=True)
class HeadPrograms:
    """Each gives this rank's logits. Batches in which no adapter changes the head take the plain one."""

    plain: Program
    adapted: Program


class Head:
    """Greedy rows exchange three numbers for each part of the vocabulary. Only the others gather their logits."""

    def __init__(
        self, programs: HeadPrograms, body: Planner, communicator: Communicator, vocabulary: Sequence[Range], rank: int
    ) -> None:
        self._programs, self._communicator, self._previous = programs, communicator, body.previous
        self._planner = Planner(Limits(ROWS, ROWS), body.adapters)
        self._widths, self._rank = [len(ids) for ids in vocabulary], rank
        self._summarise = Summarise(vocabulary[rank].start, -(-max(self._widths) // _PART))
        self._device = body.previous.device
        self._apply: Callable[[Plugin, Batch, Tensors], tuple[Tensor, ...]] = (
            (lambda plugin, *arguments: plugin.run(*arguments))
            if self._device.type == "cuda"
            else (lambda plugin, *arguments: plugin.reference(*arguments))
        )
        self._unadapted = self._plan([0])
        self._draw = functools.partial(self._apply, Draw(), self._unadapted)

    def compile(self, compiler: Launcher, like: Tensor) -> None:
        """Ask for the sampler, and for the adapted head's kernels at any number of rows in few tiles or in many."""
        operands = {"logits": like.new_empty(1, 1).float(), "settings": like.new_empty(1, 4).double()}
        Draw().run(dataclasses.replace(self._unadapted, launcher=compiler), operands)
        hidden = like.new_zeros(ROWS, like.shape[1])
        sizes = [ROWS >> halvings for halvings in range(ROWS.bit_length())]
        for rows, slots, general in itertools.product(sizes, (1, 2), (False, True)):
            batch = self._plan([row % slots for row in range(rows)])
            self._programs.adapted(dataclasses.replace(batch, general=general, launcher=compiler), hidden[:rows])

    def warm_up(self, like: Tensor) -> None:
        """Take every path once, at its largest."""
        hidden = like.new_zeros(ROWS, like.shape[1])
        self._programs.adapted(self._plan([0] * ROWS), hidden)
        choices = dict.fromkeys(range(ROWS), Choice(temperature=1.0, top_p=0.5, alternatives=1))
        self(Step(Sequences([0] * ROWS, [ROWS], [0], [0], [[]]), list(range(ROWS)), choices), hidden).read()

    def __call__(self, step: Step, hidden: Tensor) -> Picks:
        slots: list[int] = []  # of each row, if any row's adapter changes the head
        if not self._planner.adapters.heads.keys().isdisjoint(step.sequences.slots):
            slots = np.repeat(step.sequences.slots, step.sequences.counts)[step.rows].tolist()
        if step.rows == list(range(len(step.rows))):
            hidden = hidden[: len(step.rows)]
        else:
            hidden = hidden[to_device(step.rows, torch.int64, self._device)]
        ids, logprobs, alternatives = [], [], []
        for first in range(0, len(step.rows), ROWS):
            part, part_slots = hidden[first : first + ROWS], slots[first : first + ROWS]
            own = self._own_heads(part_slots)
            logits = self._logits(part, [0 if slot in own else slot for slot in part_slots])
            (summary,) = self._apply(self._summarise, self._unadapted, {"logits": logits})
            picked = self._apply(Pick(), self._unadapted, {"summaries": self._communicator.all_gather(summary)})
            choices = {index: one for index, one in step.choices.items() if first <= index < first + ROWS}
            for slot, members in own.items():
                weights, rows = self._planner.adapters.heads[slot], to_device(members, torch.int64, self._device)
                widths = [*self._widths[:-1], self._widths[-1] + weights.added_ids]
                theirs = _own_logits(weights, part[rows], logits[rows], widths[self._rank])
                their_choices = {first + row: choices.pop(first + row, Choice()) for row in members}
                alternatives += self._choose(theirs, widths, their_choices, rows, picked)
            if choices:
                rows = to_device([index - first for index in choices], torch.int64, self._device)
                alternatives += self._choose(logits[rows], self._widths, choices, rows, picked)
            ids.append(picked[0])
            logprobs.append(picked[1])
        all_ids, all_logprobs = _joined(ids, self._previous), _joined(logprobs, hidden)
        self._previous[: len(all_ids)] = all_ids[: len(self._previous)]
        picks = Picks(_to_host(all_ids), _to_host(all_logprobs), alternatives, self._event())
        if picks.done:
            picks.done.record()
        return picks

    def _event(self) -> torch.cuda.Event | None:
        return torch.cuda.Event() if self._device.type == "cuda" else None

    def _plan(self, slots: list[int]) -> Batch:
        runs = [(slot, len(list(rows))) for slot, rows in itertools.groupby(slots)]
        counts, zeros = [count for _, count in runs], [0] * len(runs)
        return self._planner.plan(Sequences([0] * len(slots), counts, zeros, [s for s, _ in runs], [[] for _ in runs]))

    def _own_heads(self, slots: list[int]) -> dict[int, list[int]]:
        """The rows of each slot whose adapter replaces rows of the head, or has another number of them."""
        own: dict[int, list[int]] = {}
        for row, slot in enumerate(slots):
            if (weights := self._planner.adapters.heads.get(slot)) and (
                weights.weight is not None or weights.token_rows is not None or weights.added_ids
            ):
                own.setdefault(slot, []).append(row)
        return own

    def _logits(self, hidden: Tensor, slots: list[int]) -> Tensor:
        if not self._planner.adapters.heads.keys().isdisjoint(slots):
            return self._programs.adapted(self._plan(slots), hidden)[0]
        return self._programs.plain(self._unadapted, hidden)[0]

    def _choose(
        self,
        logits: Tensor,
        widths: Sequence[int],
        choices: Mapping[int, Choice],
        rows: Tensor,
        picked: Sequence[Tensor],
    ) -> list[Alternatives]:
        """Overwrite the greedy picks of `rows`, which have these logits and choices."""
        whole = self._communicator.join_columns(logits, widths).float()
        ids = choose(whole, list(choices.values()), self._previous, self._draw)
        logprobs = whole.log_softmax(1)
        picked[0][rows], picked[1][rows] = ids.int(), logprobs.gather(1, ids[:, None])[:, 0]
        counts = {index: choice.alternatives for index, choice in choices.items()}
        if not any(counts.values()):
            return []
        top = logprobs.topk(min(max(counts.values()), whole.shape[1]), dim=1)
        return [Alternatives(counts, _to_host(top.indices), _to_host(top.values))]


def _own_logits(weights: ModuleWeights, hidden: Tensor, base: Tensor, width: int) -> Tensor:
    """This rank's `width` logits under an adapter with a head of its own, which shares no product with any other."""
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
