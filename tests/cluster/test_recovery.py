"""Ranks that die or hang, in float32 on the CPU."""

import math
import shutil
import signal
import threading
from unittest import mock

import pytest
from msgspec.structs import replace

from tests.support.faults import PHASES, running, sabotage, strike, workload
from tests.support.serving import wait_until
from tp_runtime import LLM, RankError, SamplingParams, TpRuntimeError
from tp_runtime.core import supervisor, watchdog
from tp_runtime.executor.launchers.ray_session import RaySession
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
    before, patient = llm.ranks(), core._supervisor.options

    def stop():
        strike(llm, 1, signal.SIGSTOP)
        monkeypatch.setattr(core._supervisor, "options", replace(patient, step_timeout=3.0))

    with sabotage(PHASES["decode"], stop, rank=1):
        answers = workload(llm, ADAPTERS)
    assert answers == workload(tiny_llm, ADAPTERS)
    assert f"rank 1 (pid {before[1].pid} on {before[1].node}) hung: no reply within step_timeout=3 s" in caplog.text
    assert not running(info.pid for info in before)


def test_an_idle_rank_that_stops_is_unhealthy_until_it_goes_on_or_is_replaced(llm, core, monkeypatch, caplog):
    before, client, restarts = llm.ranks(), llm._engine.core_client, core.num_restarts
    monkeypatch.setattr(watchdog, "HEARTBEAT_TIMEOUT", 2.1)
    strike(llm, 1, signal.SIGSTOP)
    wait_until(lambda: not client.ready)
    strike(llm, 1, signal.SIGCONT)
    wait_until(lambda: client.healthy)
    assert core.num_restarts == restarts

    strike(llm, 1, signal.SIGSTOP)
    wait_until(lambda: not client.ready)
    with mock.patch.object(core._supervisor, "options", replace(core._supervisor.options, step_timeout=1.0)):
        wait_until(lambda: core.num_restarts > restarts)
    assert f"rank 1 (pid {before[1].pid} on {before[1].node}) hung" in caplog.text
    assert len(llm.generate([1, 2, 3], GREEDY)[0].token_ids) == 4


def test_removed_temporary_folders_lose_no_adapter_and_stop_no_restart(llm, core, tiny_llm, zoo, tmp_path):
    def clean():
        for folder in (core._supervisor.folder, RaySession._janitor.folder):
            shutil.rmtree(folder, ignore_errors=True)

    llm.load_adapter("lora", shutil.copytree(zoo.adapters("llama")["lora"], tmp_path / "lora"), replace=True)
    shutil.rmtree(tmp_path / "lora")  # so that the runtime's copy is the only one
    expected, restarts = workload(tiny_llm, ADAPTERS), core.num_restarts
    clean()
    with sabotage(PHASES["decode"], lambda: (clean(), strike(llm, 0))):
        assert workload(llm, ADAPTERS) == expected
    assert core.num_restarts == restarts + 1 and core._supervisor.folder.stat().st_mode & 0o777 == 0o700
    clean()
    load_adapters(llm, zoo)
    assert workload(llm, ADAPTERS) == expected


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


def test_groups_share_the_work_and_outlive_each_other_until_all_give_up(
    ray_session, zoo, tiny_llm, monkeypatch, caplog
):
    monkeypatch.setattr(supervisor, "FIRST_BACKOFF", 0.25)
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

        client = llm._engine.core_client
        with doom(0):
            assert workload(llm, ADAPTERS) == expected
            assert groups[0].fatal_error and client.ready and not client.healthy and not client.failed.done()
            wait_until(lambda: "tried again in 0.5 s" in caplog.text, timeout=120)
        wait_until(lambda: client.healthy, timeout=120)
        assert workload(llm, ADAPTERS) == expected and groups[0].scheduler.waiting.num_steps > 1

        monkeypatch.setattr(supervisor, "FIRST_BACKOFF", 600)
        cause = r"gave up after 1 restarts: rank \d \(pid \d+ on 127.0.0.1\) died"
        with doom(0), doom(1), pytest.raises(RankError, match=cause):
            llm.generate([1, 2], GREEDY)
        assert "gave up" in str(client.failed.result(0))
        with pytest.raises(RankError, match="gave up"):
            llm.generate([1, 2], GREEDY)
        assert not running(info.pid for info in llm.ranks())
