"""Sliding layers free what is behind their window, and recurrent layers save states for the prefix cache."""

import pytest

from tests.support.scheduling import Bench
from tests.support.simulated_ranks import MODELS, attention, check_random_traffic
from tp_plugins.batch import BLOCK_SIZE
from tp_runtime.core import kv_cache_groups


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("model", MODELS)
def test_answers_are_those_of_each_request_alone_and_no_block_is_lost(monkeypatch, model, seed):
    monkeypatch.setattr(kv_cache_groups, "SAVE_INTERVAL", 2 * BLOCK_SIZE)
    check_random_traffic(seed, MODELS[model])


def steps(bench, count):
    for _ in range(count):
        bench.step()


def test_a_sliding_group_holds_its_window_and_one_step():
    bench = Bench(max_tokens=256, cache_groups=(attention(100, width=3), attention()))
    request, held = bench.add(prompt=range(1000), tokens=200), []
    while not request.is_finished:
        bench.step()
        held += [len(table) for table in request.block_tables[:1]]
    assert held[:4] == [3 * 4, 3 * 6, 3 * 6, 3 * 6] and set(held[4:]) == {3 * 2, 3 * 3}


def test_a_prefix_hits_while_the_window_at_its_end_is_cached():
    bench = Bench(blocks=14, max_tokens=64, cache_groups=(attention(64), attention()))
    assert bench.run(prompt=range(520)) == 520  # which evicts the sliding group's first blocks
    assert bench.run(prompt=range(520)) == 8
    assert bench.run(prompt=range(70)) == 70


def test_a_hit_that_one_group_shortens_must_suit_the_others_too():
    bench = Bench(cache_groups=(attention(64), attention()))
    request = bench.add(prompt=range(330))
    bench.step()
    pool, hashes = bench.scheduler.kv_cache_manager._pool, request.block_hashes
    pool.discard(hashes[3] + b"1 0")  # the full group now has 3 blocks,
    pool.discard(hashes[2] + b"0 0")  # where the sliding one lacks its window
    assert bench.run(prompt=range(330)) == 330 - 2 * BLOCK_SIZE


@pytest.mark.parametrize(("model", "each_twin"), [("mixed", 1), ("recurrent", 42)])
def test_equal_prompts_in_one_step_are_computed_once(model, each_twin):
    bench = Bench(blocks=256, max_tokens=2048, cache_groups=MODELS[model])
    for _ in range(8):
        bench.add(prompt=range(170), tokens=3)
    steps(bench, 8)
    assert bench.tokens_run == 170 + 7 * each_twin + 8 * 2


def test_a_state_is_saved_where_prompts_part():
    bench = Bench(blocks=256, max_tokens=2048, cache_groups=MODELS["recurrent"])
    for own in range(8):
        bench.add(prompt=[*range(200), *[own] * 100])
    steps(bench, 8)
    assert bench.tokens_run <= 2 * 300 + 6 * (300 - 192)
    assert bench.run(prompt=[*range(200), 9]) == 9


def test_a_long_prefill_saves_states_on_its_way():
    bench = Bench(blocks=512, max_tokens=1000, cache_groups=MODELS["recurrent"])
    bench.run(prompt=range(10_000))
    assert bench.run(prompt=[*range(9500), 1]) < 9501 - 2 * kv_cache_groups.SAVE_INTERVAL


def test_decoding_copies_nothing_and_keeps_only_its_latest_state_for_the_next_turn():
    bench = Bench(cache_groups=MODELS["recurrent"])
    request, held = bench.add(prompt=range(10), tokens=200), []
    while not request.is_finished:
        bench.step()
        held += [len(table) for table in request.block_tables[:1]]
    assert not bench.sent and (held.count(4), held.count(2)) == (3, len(held) - 3)
    assert bench.run(prompt=[*request.token_ids, 1]) == 211 - 192
    assert bench.run(prompt=request.token_ids[:130]) == 130


def test_without_the_prefix_cache_a_prompt_is_one_step_and_one_state():
    bench = Bench(blocks=7, enable_prefix_caching=False, cache_groups=MODELS["recurrent"])
    request = bench.add(prompt=range(300))
    bench.step()
    assert request.is_finished
