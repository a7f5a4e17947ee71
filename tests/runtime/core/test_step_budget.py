"""While streams decode, prefill comes in chunks of about the same time on any hardware. The clock is the test's own."""

import pytest

from tests.support.scheduling import Bench
from tp_runtime.core.step_budget import _BACKLOG_STEPS, TARGET_SECONDS, StepBudget


def step_sizes(streaming, token_seconds, prompts, decode_seconds=0.005):
    """Of the steps that prefill the prompts, one after the other, beside a request that decodes."""
    bench, now, sizes = Bench(blocks=4096, max_tokens=8192, enable_prefix_caching=False), [0.0], []
    bench.scheduler.step_budget = StepBudget(lambda: now[0])
    bench.add(tokens=1000).streaming = streaming

    def step():
        forward = bench.scheduler.schedule().forward
        sizes.append(len(forward.sequences.tokens))
        now[0] += max(decode_seconds, sizes[-1] * token_seconds)
        bench.reply(*[7] * len(forward.logits_indices))

    for _ in range(100):
        step()
    for length in prompts:
        request = bench.add(prompt=[1] * length)
        while not request.is_finished:
            step()
    return sizes[100:]


def test_offline_work_keeps_large_steps():
    assert step_sizes(False, 25e-6, [8000]) == [8001]


@pytest.mark.parametrize("token_seconds", [10e-6, 25e-6, 60e-6])
def test_steps_settle_at_the_target_time(token_seconds):
    length = int(_BACKLOG_STEPS * TARGET_SECONDS / token_seconds)  # the longest that is no backlog
    assert max(step_sizes(True, token_seconds, [length] * 10)[-5:]) * token_seconds == pytest.approx(
        TARGET_SECONDS, 0.15
    )


def test_a_backlog_at_most_doubles_them():
    assert max(step_sizes(True, 25e-6, [40000])) * 25e-6 == pytest.approx(2 * TARGET_SECONDS, 0.1)


def test_where_decoding_alone_is_slow_a_step_takes_three_times_as_long():
    assert max(step_sizes(True, 1e-4, [5000] * 10, decode_seconds=0.05)[-5:]) * 1e-4 == pytest.approx(0.15, 0.1)
