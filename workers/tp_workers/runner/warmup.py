"""What a GPU rank does before it serves, so that no step waits for a kernel to compile or finds its memory taken."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from tp_plugins.batch import ForwardBatch, Sequences
from tp_plugins.launcher import Launcher
from tp_plugins.sampling import TopKTopPSample
from tp_workers.backends import Program
from tp_workers.protocol.messages import MAX_LOGITS_ROWS
from tp_workers.protocol.sampling_messages import Penalties, SamplingMetadata
from tp_workers.runner.lm_head import RANK_LIMITS, LMHead
from tp_workers.runner.sampler import Sampler


class DummyRun(NamedTuple):
    program: Program
    batch: ForwardBatch
    input: Tensor
    rank_limits: Sequence[int]


def compile_kernels(launcher: Launcher, runs: Iterable[DummyRun], warn: Callable[[str], None]) -> None:
    """Compile what each run would launch, with the adapter kernels of each of its rank limits."""
    from tp_plugins.compilation import compiling  # a CPU rank may lack Triton

    with compiling(launcher, warn) as compiler:
        for run in runs:
            for rank_limit in run.rank_limits:
                run.program(dataclasses.replace(run.batch, rank_limit=rank_limit, launcher=compiler), run.input)


def sampling_runs(lm_head: LMHead, hidden: Tensor) -> Iterator[DummyRun]:
    """The sampling kernels, and the adapted head at any number of rows in few tiles or in many."""

    def sample(batch: ForwardBatch, logits: Tensor) -> tuple[Tensor, ...]:
        inputs = {"logits": logits, "settings": logits.new_empty(1, 6).double()}
        return TopKTopPSample().run(batch, inputs) + TopKTopPSample().run(batch, inputs | {"bitmasks": logits.int()})

    yield DummyRun(sample, lm_head.base_batch, hidden.new_empty(1, 1).float(), RANK_LIMITS)
    sizes = [MAX_LOGITS_ROWS >> halvings for halvings in range(MAX_LOGITS_ROWS.bit_length())]
    for rows, num_slots in itertools.product(sizes, (1, 2)):
        yield DummyRun(
            lm_head.adapted, lm_head.batch([row % num_slots for row in range(rows)]), hidden[:rows], RANK_LIMITS
        )


def warm_up_sampling(lm_head: LMHead, sampler: Sampler, hidden: Tensor) -> None:
    """Take every path at once and at its largest, so that its memory stays reserved."""
    rows = len(hidden)
    lm_head.adapted(lm_head.batch([0] * rows), hidden)
    everything = SamplingMetadata(
        temperature=1.0, top_p=0.5, num_top_logprobs=1, logit_bias={0: 1.0}, penalties=Penalties([0, 0], 1, 1, 1, 2)
    )
    plain, masked = SamplingMetadata(temperature=1.0), SamplingMetadata(bitmask=0)
    for metadata, first in ((everything, 1), (everything, 0), (plain, 0), (masked, 0)):
        logits = lm_head.compute_logits(hidden, Sequences([0] * rows, [rows], [0], [0], [[]]), list(range(rows)))
        sampler(logits, dict.fromkeys(range(first, rows), metadata), [b"\xff" * 4] * rows * (metadata is masked)).read()
