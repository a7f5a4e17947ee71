"""The search for requests that end the ranks, against a model of a scheduler."""

import random
from dataclasses import dataclass

import pytest

from tp_runtime.core.quarantine import Quarantine


@dataclass(eq=False)
class Job:
    limit: int
    fatal_at: int | None
    num_tokens: int = 0
    num_reported_prompt_logprobs: int = 0
    is_finished: bool = False


@pytest.mark.parametrize("max_restarts", [1, 2, 3, 5])
def test_exactly_the_fatal_requests_are_blamed_within_the_allowed_restarts(max_restarts):
    for seed in range(300):
        generator, batch = random.Random(seed), 4
        jobs = [Job(generator.randint(6, 12), generator.choice([None] * 9 + [0, 1, 5])) for _ in range(10)]
        quarantine, scheduled, blamed, in_a_row = Quarantine(max_restarts, batch), [], set(), 0
        for job in jobs:
            quarantine.hold(job)
        for _ in range(2000):
            scheduled = [job for job in scheduled if not job.is_finished] + list(quarantine.release())
            if not scheduled:
                break
            if all(job.num_tokens != job.fatal_at for job in scheduled[:batch]):
                for job in scheduled[:batch]:
                    job.num_tokens, job.is_finished, in_a_row = job.num_tokens + 1, job.num_tokens + 1 == job.limit, 0
            elif culprit := quarantine.ranks_lost(scheduled):
                del quarantine.held[culprit]
                culprit.is_finished, scheduled, in_a_row = True, [], 0
                blamed.add(culprit)
            else:
                scheduled, in_a_row = [], in_a_row + 1
                assert in_a_row <= max_restarts, seed
        assert all(job.is_finished for job in jobs), seed
        assert blamed == {job for job in jobs if job.fatal_at is not None}, seed
