"""Decodes wait for prefill only where that delays nobody: while every request is of one call."""

import pytest

from tests.support.scheduling import Bench
from tp_runtime import SamplingParams
from tp_runtime.core.scheduler import Scheduler
from tp_runtime.core.tenant import Tenant


def query_lens(bench, steps):
    lens = []
    for _ in range(steps):
        forward = bench.scheduler.schedule().forward
        lens.append(sorted(forward.sequences.query_lens))
        bench.reply(*[7] * len(forward.logits_indices))
    return lens


def bench_with(calls, **keywords):
    bench = Bench(max_tokens=100, max_seqs=8, enable_prefix_caching=False)
    for call, length in zip(calls, (50, 50, 100, 98), strict=True):
        bench.add(prompt=[1] * length, tokens=9, call=call, **keywords)
    return bench


def test_decodes_take_only_the_room_that_their_calls_prompts_leave():
    assert query_lens(bench_with([object()] * 4), 4) == [[50, 50], [100], [1, 1, 98], [1] * 4]


@pytest.mark.parametrize(
    ("calls", "tenant"), [("aaab", None), ("abab", None), ([None] * 4, None), ("aaaa", Tenant("named"))]
)
def test_otherwise_every_decode_gets_its_token(calls, tenant):
    assert query_lens(bench_with(calls, tenant=tenant), 2) == [[50, 50], [1, 1, 98]]


def test_another_call_ends_it_until_the_scheduler_is_idle():
    bench = bench_with("aaaa")
    query_lens(bench, 1)
    bench.add(call="b")
    assert query_lens(bench, 1) == [[1, 1, 98]]
    while bench.scheduler.unfinished_requests():
        bench.step()
    for _ in range(2):
        bench.add(prompt=[1] * 100, tokens=2, call="c")
    assert query_lens(bench, 3) == [[100], [100], [1, 1]]


def test_a_call_is_one_generate_and_a_stream_is_none(tiny_llm, monkeypatch):
    calls, add_request = [], Scheduler.add_request
    monkeypatch.setattr(Scheduler, "add_request", lambda self, one: (calls.append(one.call), add_request(self, one)))
    tiny_llm.generate([[1, 2], [3]], SamplingParams(max_tokens=2, n=2))
    tiny_llm.generate([[4]], SamplingParams(max_tokens=2))
    list(tiny_llm.stream([5], SamplingParams(max_tokens=2)))
    first, *same, second, stream = calls
    assert same == [first] * 3
    assert len({first, second, None}) == 3
    assert stream is None
