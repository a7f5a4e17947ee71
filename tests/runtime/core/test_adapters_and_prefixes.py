"""Which adapters and prefixes the scheduler keeps on the ranks."""

from unittest.mock import ANY

import pytest

from tests.support.scheduling import Bench, adapter
from tp_plugins.batch import BLOCK_SIZE
from tp_runtime.core.admission import PATIENCE
from tp_workers.protocol.adapter_messages import Commit, Drop, Forget, Stage

PROMPT = list(range(2 * BLOCK_SIZE + 5))


def test_a_stream_on_a_resident_adapter_overtakes_but_starves_nobody():
    bench, popular = Bench(max_loras=1), adapter()
    bench.run(popular)
    stream, rare = [bench.add(popular, tokens=10)], bench.add(adapter())
    for _ in range(PATIENCE + 15):
        stream.append(bench.add(popular, tokens=10))
        bench.step()
    assert rare.is_finished
    assert sum(request.is_finished for request in stream) >= PATIENCE - 1


def test_a_large_adapter_is_not_starved_by_small_ones():
    bench = Bench(gpu_bytes=100)
    bench.add(adapter(), tokens=10)
    large = bench.add(adapter(100))
    for _ in range(15):
        bench.add(adapter(), tokens=10)
        bench.step()
    assert large.is_finished


def test_steps_go_on_while_an_adapter_loads():
    bench = Bench()
    waiting, base = bench.add(adapter()), bench.add(None, tokens=5)
    for _ in range(5):
        bench.step(staging=False)
    assert base.is_finished and not waiting.is_finished


def test_a_failure_on_one_rank_commits_on_none():
    bench = Bench(max_loras=1)
    request = bench.add(adapter())
    bench.step(errors=("no room", ""))
    assert [type(command) for command in bench.sent] == [Stage, Drop]
    assert "no room" in str(bench.outputs[request][-1].error)
    assert bench.run(adapter()) == 1


def test_the_least_recently_used_leave_each_tier_and_pinned_ones_stay():
    bench = Bench(gpu_bytes=30, host_bytes=20)
    pinned, (a, b, c, d, e) = adapter(pinned=True), (adapter() for _ in range(5))
    for version in (pinned, a, b, a, c, d, e):
        bench.run(version)
    assert list(map(bench.tier, (pinned, a, b, c, d, e))) == ["gpu", "host", "disk", "host", "gpu", "gpu"]
    assert Forget(b.number) in bench.sent
    bench.run(a)
    assert bench.sent[-2] == Stage(a.number, "", b"", ANY) and isinstance(bench.sent[-1], Commit)


def test_a_failure_of_host_memory_falls_back_on_the_file():
    bench, first = Bench(max_loras=1), adapter()
    bench.run(first)
    bench.run(adapter())
    request = bench.add(first)
    bench.step(errors=("", "cannot pin"))
    bench.step()
    bench.step()
    assert [output.finish_reason for output in bench.outputs[request]] == ["length"]
    assert Stage(first.number, "path", b"", ANY) in bench.sent[3:]


def test_a_prefix_is_shared_only_by_one_version():
    bench, version = Bench(), adapter()
    assert [bench.run(one, PROMPT) for one in (version, version, adapter(), None, None)] == [133, 5, 133, 133, 5]
    assert bench.run(version, PROMPT[: 2 * BLOCK_SIZE]) == BLOCK_SIZE  # the last token must run
    assert bench.run(version, [9, *PROMPT[1:]]) == 133  # the second block follows another first one
    assert bench.scheduler.kv_cache_manager.num_free_blocks == 64


def test_generated_tokens_are_cached_for_the_next_turn():
    bench = Bench()
    bench.run(None, PROMPT[:60], tokens=8)
    assert bench.run(None, [*PROMPT[:60], *[7] * 8, 3]) == 5


def test_cached_blocks_give_way_to_new_requests():
    bench = Bench(blocks=3)
    assert [bench.run(None, prompt) for prompt in (PROMPT, PROMPT[::-1], PROMPT)] == [133] * 3


@pytest.mark.parametrize(("options", "params"), [({"enable_prefix_caching": False}, {}), ({}, {"prompt_logprobs": 0})])
def test_every_token_runs_with_the_cache_off_or_for_scores(options, params):
    bench = Bench(**options)
    assert [bench.run(None, PROMPT, **params) for _ in range(2)] == [133, 133]
