"""Drafts, with no ranks: where they come from, how many a step takes, and that they change no answer."""

import random
import zlib
from collections import deque

import msgspec
import pytest

from tests.support.scheduling import Bench, adapter
from tests.support.simulated_ranks import MODELS, check_random_traffic
from tp_runtime.core import speculator, suffix_drafter
from tp_runtime.core.tenant import Tenant


def mostly_counting(seen):
    digest = zlib.crc32(seen)
    return (seen[-1] + 1) % 20 if digest % 8 else digest // 8 % 20


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("model", ["full", "sliding", "mixed"])
def test_answers_are_those_without_drafts_and_no_block_is_lost(monkeypatch, model, seed):
    monkeypatch.setattr(speculator, "_MAX_LOOKUPS", [0, 2, 16][seed % 3])
    bench = check_random_traffic(seed, MODELS[model], mostly_counting, max_draft_tokens=1 + seed % 8)
    assert 0 < bench.scheduler.speculator.num_accepted_tokens < bench.scheduler.speculator.num_draft_tokens
    assert not bench.scheduler.speculator._drafters


def run(bench, token_at):
    """Keeps two steps in flight, on a model that goes by the position alone. Gives each step's sequences."""
    steps, replies = [], deque()
    while bench.scheduler.unfinished_requests():
        while step := bench.scheduler.schedule():
            msgspec.msgpack.encode(step.forward)
            steps.append(sequences := step.forward.sequences)
            ends = [span.start + span.rows.stop - span.rows.start for span in sequences.spans()]
            replies.append(list(map(token_at, ends)))
        if replies:
            bench.reply(*replies.popleft())
        bench.stage()
    for reply in replies:
        bench.reply(*reply)
    return steps


def num_accepted(bench, request):
    return sum(output.accepted for output in bench.outputs[request])


def test_a_step_carries_the_drafts_in_flight_and_adds_its_own(monkeypatch):
    monkeypatch.setattr(speculator, "_MAX_LOOKUPS", 0)
    bench = Bench(max_draft_tokens=4)
    request = bench.add(prompt=[position % 50 for position in range(70)], tokens=200)
    steps = run(bench, lambda position: position % 50)
    assert (steps[1].tokens, steps[1].num_computed_tokens) == ([-1, 21, 22, 23, 24], [70, 71, 72, 73, 74])
    assert (steps[2].tokens, steps[2].num_computed_tokens[0]) == ([-1, -2, -3, -4, -5, 26, 27, 28, 29], 71)
    assert (steps[3].tokens[:5], steps[3].num_computed_tokens[0]) == ([-5, -6, -7, -8, -9], 76)
    assert all(set(step.query_lens) == {1} for step in steps[1:])
    assert bench.sampled(request) == [position % 50 for position in range(70, 270)]
    assert len(steps) == 200 - num_accepted(bench, request) <= 43


@pytest.mark.parametrize(("max_lookups", "accepted"), [(0, 0), (16, 29)])
def test_a_lookup_drafts_from_the_token_in_flight(monkeypatch, max_lookups, accepted):
    """The answer is pairs from the prompt in another order, so only a pair's first token tells its second."""
    monkeypatch.setattr(speculator, "_MAX_LOOKUPS", max_lookups)
    pairs = [(55290 + index, 100 + index) for index in range(30)]  # these ids include the surrogates
    tokens = [token for pair in pairs + pairs[::-1] for token in pair]
    bench = Bench(max_draft_tokens=4)
    request = bench.add(prompt=[*tokens[:60], 0], tokens=60)
    run(bench, lambda position: (tokens[60:] + [0] * 9)[position - 61])
    assert bench.sampled(request) == tokens[60:]
    assert num_accepted(bench, request) == accepted


def test_drafts_shorten_as_the_batch_grows():
    def drafted(num_requests):
        bench = Bench(blocks=1000, max_tokens=8192, max_draft_tokens=16)
        for index in range(num_requests):
            bench.add(prompt=[100 + index, *(position % 20 for position in range(1, 30))], tokens=40)
        return len(run(bench, lambda position: position % 20)[1].tokens) / num_requests - 1

    assert drafted(1) == 16 > drafted(16) > drafted(64) > drafted(256)


def test_drafts_stop_when_they_are_not_accepted():
    bench, tokens = Bench(max_draft_tokens=8), random.Random(0).choices(range(100), k=2000)
    bench.add(prompt=tokens[:500], tokens=1500)
    sizes = [len(step.tokens) for step in run(bench, tokens.__getitem__)]
    assert sum(sizes[1:11]) / 10 > 1.2
    assert sum(sizes[-1000:]) / 1000 < 1.1


def answer(bench, version=None, tenant=None):
    """The accepted tokens of an answer in which nothing repeats."""
    request = bench.add(version, prompt=[1, 2, 3], tokens=40, tenant=tenant)
    run(bench, lambda position: 100 + position)
    return num_accepted(bench, request)


def test_earlier_answers_draft_only_for_their_own_adapter_and_tenant():
    bench, acme = Bench(max_draft_tokens=8), Tenant("acme")
    scopes = [(None, None), (None, acme), (None, Tenant("other")), (adapter(), None), (adapter(), acme)]
    assert [answer(bench, *scope) for scope in scopes] == [0] * 5
    assert bench.scheduler.speculator.num_draft_tokens == 0
    assert all(answer(bench, *scope) > 25 for scope in scopes)


def test_a_history_goes_with_its_adapter_version():
    bench, version = Bench(max_draft_tokens=8), adapter()
    answer(bench, version)
    assert bench.scheduler.speculator.histories.num_tokens > 0
    version.retired = True
    bench.scheduler.retire_adapter(version)
    assert answer(bench, version) == 0  # as a request that was under way
    assert bench.scheduler.speculator.histories.num_tokens == 0


def test_histories_are_bounded_and_the_oldest_goes_first(monkeypatch):
    monkeypatch.setattr(suffix_drafter, "HISTORY_TOKENS", 100)
    monkeypatch.setattr(suffix_drafter, "TOTAL_HISTORY_TOKENS", 1000)
    bench, tenants = Bench(max_draft_tokens=8), [Tenant(str(index)) for index in range(5)]
    for tenant in [*tenants, *[tenants[-1]] * 30]:
        answer(bench, tenant=tenant)
        assert bench.scheduler.speculator.histories.num_tokens <= 1000
    assert answer(bench, tenant=tenants[-2]) > 25
    assert answer(bench, tenant=tenants[0]) == 0
