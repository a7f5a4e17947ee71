"""The scheduler runs one step ahead of the ranks, and names the tokens that they have yet to report."""

import gc

import pytest

from tests.support.scheduling import Bench
from tp_plugins.batch import BLOCK_SIZE
from tp_runtime import TpRuntimeError
from tp_runtime.core.request import RequestStatus


def test_the_second_step_names_the_first_ones_tokens_and_a_third_waits():
    bench = Bench()
    a, b = bench.add(prompt=[5, 6], tokens=9), bench.add(prompt=[7], tokens=9)
    first, second = bench.scheduler.schedule().forward, bench.scheduler.schedule().forward
    assert (first.sequences.tokens, first.logits_indices) == ([5, 6, 7], [1, 2])
    assert (second.sequences.tokens, second.sequences.num_computed_tokens) == ([-1, -2], [2, 1])
    assert bench.scheduler.schedule() is None
    bench.reply(50, 70)
    assert (a.token_ids, b.token_ids) == ([5, 6, 50, -1], [7, 70, -2])
    assert (a.num_tokens, a.num_computed_tokens) == (3, 3)


def test_no_step_is_sent_for_a_token_past_the_limit():
    bench = Bench()
    request = bench.add(tokens=1)
    assert bench.scheduler.schedule() and bench.scheduler.schedule() is None
    bench.reply(9)
    assert [(one.token_id, one.finish_reason) for one in bench.outputs[request]] == [(9, "length")]


@pytest.mark.parametrize("aborted", [False, True])
def test_the_token_in_flight_for_a_finished_request_is_dropped(aborted):
    bench = Bench()
    ending, going = bench.add(tokens=9, stop_token_ids=[] if aborted else [3]), bench.add(tokens=9)
    bench.scheduler.schedule(), bench.scheduler.schedule()
    bench.reply(3, 10)
    if aborted:
        bench.scheduler.finish_request(ending, TpRuntimeError("cancelled"))
    assert bench.scheduler.schedule().forward.sequences.tokens == [-2]  # still the second row of the step before
    bench.reply(4, 11)
    assert (bench.sampled(ending), bench.sampled(going)) == ([3], [10, 11])
    assert (ending.status, going.status) == (RequestStatus.FINISHED, RequestStatus.RUNNING)


def test_a_preempted_request_waits_for_its_token_in_flight_and_keeps_it():
    bench = Bench(blocks=2)
    older, newer = bench.add(prompt=[1] * BLOCK_SIZE, tokens=2), bench.add(prompt=[2], tokens=2)
    bench.scheduler.schedule(), bench.scheduler.schedule()
    assert (newer.status, newer.has_placeholders) == (RequestStatus.WAITING, True)
    bench.reply(10, 20)
    bench.reply(11)
    assert older.is_finished
    assert bench.scheduler.schedule().forward.sequences.tokens == [2, 20]


def test_a_step_leaves_the_garbage_collector_nothing_to_count_for_each_request():
    bench = Bench(blocks=512)
    for _ in range(256):
        bench.add(tokens=9, temperature=1.0)
    bench.step()
    gc.collect()  # which also empties the interpreter's free lists
    gc.disable()
    try:
        step = bench.scheduler.schedule()
        counted = gc.get_count()[0]
    finally:
        gc.enable()
    assert len(step.sample.metadata) == 256 and counted < 64
