"""The scheduler, stepped by hand."""

import itertools
from unittest.mock import Mock

import pytest

from tp_plugins.batch import BLOCK_SIZE
from tp_runtime import SamplingParams
from tp_runtime.adapters.version import AdapterVersion, Description, File
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.core.request import Request
from tp_runtime.core.scheduler import PATIENCE, Scheduler
from tp_runtime.loader.executor_config import make_executor_config
from tp_runtime.options import Options
from tp_workers.protocol.adapter_messages import Commit, Drop, Forget, Stage, Staged
from tp_workers.protocol.messages import ModelRunnerOutput

NUMBERS = itertools.count(1)
PROMPT = list(range(2 * BLOCK_SIZE + 5))


def adapter(size=10, name="tenant", pinned=False):
    description = Description(b"", "lora", 8, (), size, 301, False)
    return AdapterVersion(next(NUMBERS), name, description, File("path", size), None, pinned=pinned)


class Bench:
    """Stands where the engine core and two ranks would."""

    def __init__(self, zoo, blocks=64, **options):
        options = Options(tensor_parallel_size=2, **options)
        self.sent, self._heard, self.tokens_run = [], 0, 0
        executor_config = make_executor_config(Checkpoint.open(zoo.model("llama")), options, "cpu")
        self.scheduler = Scheduler(executor_config, options, blocks, self.sent.append)
        self.tier = self.scheduler.adapter_manager.tier

    def add(self, version, prompt=(1,), tokens=1, **params):
        listener = Mock(**{"generated.side_effect": lambda token, logprob, others, last: last is not None})
        request = Request(list(prompt), SamplingParams(**params), version, listener, len(prompt) + tokens, frozenset())
        self.scheduler.add_request(request)
        return request

    def step(self, errors=("", ""), staging=True):
        if step := self.scheduler.schedule():
            self.tokens_run += len(step.sequences.tokens)
            self.scheduler.update_from_output(
                0, ModelRunnerOutput([7] * len(step.logits_indices), [0.0] * len(step.logits_indices))
            )
        while staging and self._heard < len(self.sent):
            command, self._heard = self.sent[self._heard], self._heard + 1
            for rank, error in enumerate(errors if isinstance(command, Stage) else ()):
                self.scheduler.update_from_output(rank, Staged(command.version, error))

    def run(self, *arguments, **keywords):
        """The number of tokens that a request has to compute."""
        before, request = self.tokens_run, self.add(*arguments, **keywords)
        for _ in range(100):
            self.step()
            if request.ended:
                return self.tokens_run - before
        raise AssertionError("the request never ended")


def test_a_stream_on_a_resident_adapter_overtakes_but_starves_nobody(zoo):
    bench, popular = Bench(zoo, max_loras=1), adapter()
    bench.run(popular)
    stream, rare = [bench.add(popular, tokens=10)], bench.add(adapter())
    for _ in range(PATIENCE + 15):
        stream.append(bench.add(popular, tokens=10))
        bench.step()
    assert rare.ended
    assert sum(request.ended for request in stream) >= PATIENCE - 1


def test_a_large_adapter_is_not_starved_by_small_ones(zoo):
    bench = Bench(zoo, adapter_gpu_bytes=100)
    bench.add(adapter(), tokens=10)
    large = bench.add(adapter(100))
    for _ in range(15):
        bench.add(adapter(), tokens=10)
        bench.step()
    assert large.ended


def test_steps_go_on_while_an_adapter_loads(zoo):
    bench = Bench(zoo)
    waiting, base = bench.add(adapter()), bench.add(None, tokens=5)
    for _ in range(5):
        bench.step(staging=False)
    assert base.ended and not waiting.ended


def test_a_failure_on_one_rank_commits_on_none(zoo):
    bench = Bench(zoo, max_loras=1)
    request = bench.add(adapter())
    bench.step(errors=("no room", ""))
    assert [type(command) for command in bench.sent] == [Stage, Drop]
    assert "no room" in str(request.listener.failed.call_args.args[0])
    assert bench.run(adapter()) == 1


def test_the_least_recently_used_leave_each_tier_and_pinned_ones_stay(zoo):
    bench = Bench(zoo, adapter_gpu_bytes=30, adapter_host_bytes=20)
    pinned, (a, b, c, d, e) = adapter(pinned=True), (adapter() for _ in range(5))
    for version in (pinned, a, b, a, c, d, e):
        bench.run(version)
    assert list(map(bench.tier, (pinned, a, b, c, d, e))) == ["gpu", "host", "disk", "host", "gpu", "gpu"]
    assert Forget(b.number) in bench.sent
    bench.run(a)
    assert bench.sent[-2] == Stage(a.number, "", b"") and isinstance(bench.sent[-1], Commit)


def test_a_failure_of_host_memory_falls_back_on_the_file(zoo):
    bench, first = Bench(zoo, max_loras=1), adapter()
    bench.run(first)
    bench.run(adapter())
    request = bench.add(first)
    bench.step(errors=("", "cannot pin"))
    bench.step()
    bench.step()
    request.listener.finished.assert_called_once()
    assert Stage(first.number, "path", b"") in bench.sent[3:]


def test_a_prefix_is_shared_only_by_one_version(zoo):
    bench, version = Bench(zoo), adapter()
    assert [bench.run(one, PROMPT) for one in (version, version, adapter(), None, None)] == [133, 5, 133, 133, 5]
    assert bench.run(version, PROMPT[: 2 * BLOCK_SIZE]) == BLOCK_SIZE  # the last token must run
    assert bench.run(version, [9, *PROMPT[1:]]) == 133  # the second block follows another first one
    assert bench.scheduler.kv_cache_manager.num_free_blocks == 64


def test_generated_tokens_are_cached_for_the_next_turn(zoo):
    bench = Bench(zoo)
    bench.run(None, PROMPT[:60], tokens=8)
    assert bench.run(None, [*PROMPT[:60], *[7] * 8, 3]) == 5


def test_cached_blocks_give_way_to_new_requests(zoo):
    bench = Bench(zoo, blocks=3)
    assert [bench.run(None, prompt) for prompt in (PROMPT, PROMPT[::-1], PROMPT)] == [133] * 3


@pytest.mark.parametrize(("options", "params"), [({"enable_prefix_caching": False}, {}), ({}, {"prompt_logprobs": 0})])
def test_every_token_runs_with_the_cache_off_or_for_scores(zoo, options, params):
    bench = Bench(zoo, **options)
    assert [bench.run(None, PROMPT, **params) for _ in range(2)] == [133, 133]
