"""Ranks that die or hang, in float32 on the CPU."""

import math
import signal
import threading
from unittest import mock

import pytest
from msgspec.structs import replace

from tests.support.faults import PHASES, running, sabotage, strike, workload
from tp_runtime import LLM, RankError, SamplingParams, TpRuntimeError
from tp_runtime.frontend.output_processor import OutputProcessor
from tp_workers.protocol.messages import Forward

pytestmark = pytest.mark.timeout(600)
ADAPTERS = ["lora", "dora"]
GREEDY = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True)
POISON = [290, 291, 292]


def poisoned(command):
    return isinstance(command, Forward) and set(POISON) <= set(command.sequences.tokens)


def load_adapters(llm, zoo):
    for name in ADAPTERS:
        llm.load_adapter(name, zoo.adapters("llama")[name], replace=True)


@pytest.fixture(scope="module")
def shared(ray_session, zoo):
    with LLM(zoo.model("llama"), 2, engine="cpu", max_num_batched_tokens=48, max_restarts=2) as llm:
        yield llm


@pytest.fixture
def llm(shared, zoo):
    load_adapters(shared, zoo)  # as new versions, which the ranks must load again
    return shared


@pytest.fixture
def core(llm):
    return llm._engine.core_client.cores[0]


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("phase", PHASES)
def test_a_killed_rank_changes_no_answer(llm, core, tiny_llm, phase, rank, caplog):
    salt, before, restarts = len(phase) + 20 * rank, llm.ranks(), core.num_restarts
    with sabotage(PHASES[phase], lambda: strike(llm, rank), rank):
        answers = workload(llm, ADAPTERS, salt)
    assert answers == workload(tiny_llm, ADAPTERS, salt)
    assert core.num_restarts == restarts + 1
    assert f"because rank {rank} (pid {before[rank].pid} on {before[rank].node}) died" in caplog.text
    assert not running(info.pid for info in before)


def test_the_watchdog_names_and_replaces_a_stopped_rank(llm, core, tiny_llm, monkeypatch, caplog):
    before, patient = llm.ranks(), core._options

    def stop():
        strike(llm, 1, signal.SIGSTOP)
        monkeypatch.setattr(core, "_options", replace(patient, step_timeout=3.0))

    with sabotage(PHASES["decode"], stop, rank=1):
        answers = workload(llm, ADAPTERS)
    assert answers == workload(tiny_llm, ADAPTERS)
    assert f"rank 1 (pid {before[1].pid} on {before[1].node}) hung: no reply within step_timeout=3 s" in caplog.text
    assert not running(info.pid for info in before)


def test_a_request_that_keeps_killing_ranks_fails_alone(llm, tiny_llm):
    prompts, results = [POISON, [1, 2, 3], [4, 5]], {}
    requests = [llm._engine.make_request(prompt, GREEDY, None) for prompt in prompts]
    with sabotage(poisoned, lambda: strike(llm, 1), rank=1, times=math.inf):
        llm._engine.add_requests(requests, results.__setitem__)
        later = llm.generate(prompts[1], GREEDY)
    assert isinstance(results[0], RankError)
    assert "even when it runs alone: rank 1 (pid" in str(results[0])
    expected = [answer.token_ids for answer in tiny_llm.generate(prompts[1:], GREEDY)]
    assert [results[1].token_ids, results[2].token_ids, later[0].token_ids] == [*expected, expected[0]]


@pytest.mark.parametrize("method", ["_add_prompt_logprob", "_add_token", "_take_completion"])
def test_an_exception_in_an_output_processor_fails_only_its_request(llm, core, method):
    restarts = core.num_restarts
    with (
        mock.patch.object(OutputProcessor, method, side_effect=KeyError("bug")),
        pytest.raises(TpRuntimeError, match="bug"),
    ):
        llm.generate([1, 2, 3], SamplingParams(max_tokens=3, prompt_logprobs=0))
    assert len(llm.generate([1, 2, 3], GREEDY)[0].token_ids) == 4
    assert (core.num_restarts, core.num_unfinished_requests) == (restarts, 0)


def test_groups_share_the_work_and_outlive_each_other_until_restarts_run_out(ray_session, zoo, tiny_llm):
    with LLM(zoo.model("llama"), data_parallel_size=2, engine="cpu", max_num_batched_tokens=48, max_restarts=1) as llm:
        load_adapters(llm, zoo)
        groups, expected = llm._engine.core_client.cores, workload(tiny_llm, ADAPTERS)
        assert [info.rank for info in llm.ranks()] == [0, 1]
        for name in ADAPTERS * 3:
            llm.generate([1, 2], GREEDY, name)
        assert [group.scheduler.adapter_manager.loads for group in groups] == [1, 1]
        assert workload(llm, ADAPTERS) == expected

        def doom(index):
            """Whatever it is asked to run, the group's rank dies."""
            return sabotage(
                lambda command: isinstance(command, Forward) and groups[index]._thread is threading.current_thread(),
                lambda: strike(llm, index),
                times=math.inf,
            )

        with doom(0):
            assert workload(llm, ADAPTERS) == expected
        assert groups[0].fatal_error
        with doom(1), pytest.raises(RankError, match=r"gave up after 1 restarts: rank 1 \(pid \d+ on 127.0.0.1\) died"):
            llm.generate([1, 2], GREEDY)
        with pytest.raises(RankError, match="gave up"):
            llm.generate([1, 2], GREEDY)
        assert not running(info.pid for info in llm.ranks())
