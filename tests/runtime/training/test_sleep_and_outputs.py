"""What a trainer gets back, and sleeping, on two groups of two CPU ranks."""

import asyncio
import dataclasses
import json
import math
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from tests.support.faults import running, sabotage, strike, workload
from tests.support.models import random_prompts, token_logprobs
from tests.support.processors import their_processed_logprobs
from tests.support.serving import as_async, wait_until
from tp_runtime import (
    LLM,
    ConfigError,
    RankError,
    RequestError,
    SamplingParams,
    StructuredOutputsParams,
    TpRuntimeError,
)
from tp_runtime.core import supervisor
from tp_runtime.loader.executor_config import ExecutorConfig
from tp_runtime.tokenizer import Tokenizer
from tp_workers.protocol.messages import Sleep, WakeUp

GREEDY = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True)
PROMPT, LONG = random_prompts([9, 150], seed=3)
ADAPTERS = ["lora", "dora"]


@pytest.fixture
def llm(rollout_llm, zoo):
    for name in ADAPTERS:
        rollout_llm.load_adapter(name, zoo.adapters("llama")[name], replace=True, pin=name == "dora")
    return rollout_llm


def replace_with_tensors(llm, name, folder):
    config = json.loads((folder / "adapter_config.json").read_text())
    llm.load_adapter(name, load_file(folder / "adapter_model.safetensors"), replace=True, config=config)


def info(llm, name):
    return next(one for one in llm.adapters() if one.name == name)


def test_processed_logprobs_are_those_of_transformers_processors(llm, zoo):
    digits = llm.get_tokenizer().encode("0123456789")
    cases = [
        dict(temperature=0.7),
        dict(temperature=0),
        dict(temperature=0, top_k=3, repetition_penalty=1.5),
        dict(temperature=1.3, top_k=20, top_p=0.8),
        dict(top_p=0.3),
        dict(temperature=0.6, min_p=0.2, logit_bias={5: 4.0}, repetition_penalty=1.2),
        dict(temperature=0.5, top_k=4, structured_outputs=StructuredOutputsParams(regex="[0-9]{9}")),
    ]
    common = dict(max_tokens=6, seed=1, ignore_eos=True)
    params = [SamplingParams(**common, **case, logprobs=count) for case in cases for count in (0, 8)]
    for answer, one in zip(llm.generate([PROMPT] * len(params), params, "dora"), params, strict=True):
        theirs = their_processed_logprobs(
            zoo.reference("llama", "dora"), answer, one, one.structured_outputs and digits
        )
        assert answer.logprobs == pytest.approx(theirs[range(6), answer.token_ids].tolist(), abs=1e-4)
        for ours, row in zip(answer.top_logprobs, theirs, strict=True) if one.logprobs else ():
            finite = {token: row[token].item() for token in row.topk(8).indices.tolist() if row[token] != -math.inf}
            assert ours == pytest.approx(finite, abs=1e-4)


def test_the_mode_changes_no_token_and_no_prompt_logprob(llm, tiny_llm, zoo):
    assert workload(llm, ADAPTERS) == workload(tiny_llm, ADAPTERS)
    (answer,) = llm.generate(PROMPT, SamplingParams(temperature=0.3, top_k=2, prompt_logprobs=0), "lora")
    theirs = token_logprobs(zoo.reference("llama", "lora"), PROMPT)
    torch.testing.assert_close(torch.tensor(answer.prompt_logprobs), theirs, atol=1e-4, rtol=0)


def test_an_answer_names_the_version_that_made_it(llm, zoo):
    llm.load_adapter("counted", zoo.adapters("llama")["lora"])
    stream = llm.stream(PROMPT, dataclasses.replace(GREEDY, max_tokens=20), "counted")
    first = next(stream)
    replace_with_tensors(llm, "counted", zoo.adapters("llama")["dora"])
    assert {part.adapter_version for part in (first, *stream)} == {1}
    new, base = llm.generate([PROMPT] * 2, dataclasses.replace(GREEDY, n=2), ["counted", None])
    assert [one.adapter_version for one in (*new.outputs, base)] == [2, 2, None]
    llm.unload_adapter("counted")
    llm.load_adapter("counted", zoo.adapters("llama")["lora"])
    assert info(llm, "counted").version == 3
    llm.unload_adapter("counted")


def test_ids_go_in_and_out_with_no_tokenizer(tiny_llm):
    (expected,) = tiny_llm.generate(PROMPT, GREEDY, "dora")
    with mock.patch.multiple(Tokenizer, encode=None, decode=None, token_bytes=None):
        (answer,) = tiny_llm.generate(PROMPT, dataclasses.replace(GREEDY, detokenize=False), "dora")
    assert expected.text and answer == dataclasses.replace(expected, text="")
    with pytest.raises(RequestError, match="stop strings need text"):
        SamplingParams(stop="a", detokenize=False)


def test_sleep_waits_for_requests_and_keeps_adapters_and_pins(llm, tiny_llm, zoo):
    (expected,) = tiny_llm.generate(LONG, long := dataclasses.replace(GREEDY, max_tokens=30), "lora")
    stream, before = llm.stream(LONG, long, "lora"), llm.ranks()
    first = next(stream)
    llm.sleep()
    llm.sleep()
    assert [token for part in (first, *stream) for token in part.token_ids] == expected.token_ids
    assert llm.is_sleeping() and [rank.memory.kv_cache for rank in llm.ranks()] == [0] * 4
    assert [info(llm, name).tier for name in ADAPTERS] == ["host", "host"]
    with pytest.raises(TpRuntimeError, match="asleep; call wake_up"):
        llm.generate(PROMPT)
    llm.wake_up()
    assert not llm.is_sleeping() and [info(llm, name).tier for name in ADAPTERS] == ["host", "gpu"]
    assert [(one.pid, one.memory.kv_cache) for one in llm.ranks()] == [(one.pid, one.memory.kv_cache) for one in before]
    hits = [core.stats().num_prefix_cache_hit_tokens for core in llm._engine.core_client.cores]
    assert llm.generate(LONG, long, "lora")[0].token_ids == expected.token_ids
    assert [core.stats().num_prefix_cache_hit_tokens for core in llm._engine.core_client.cores] == hits


def test_adapters_are_replaced_in_its_sleep(llm, tiny_llm, zoo):
    async def train(llm):
        await llm.sleep()
        await llm.unload_adapter("lora")
        await llm.load_adapter("dora", zoo.adapters("llama")["partial"], replace=True)
        assert llm.is_sleeping() and (info(llm, "dora").tier, info(llm, "dora").pinned) == ("disk", True)
        await llm.wake_up()

    asyncio.run(train(as_async(llm)))
    assert info(llm, "dora").tier == "gpu"
    assert (
        llm.generate(PROMPT, GREEDY, "dora")[0].token_ids == tiny_llm.generate(PROMPT, GREEDY, "partial")[0].token_ids
    )
    assert [core.scheduler.adapter_manager.host_bytes for core in llm._engine.core_client.cores] == [0, 0]


def test_ranks_that_die_in_their_sleep_are_replaced_only_when_woken(llm, tiny_llm, caplog):
    before = [rank.pid for rank in llm.ranks()]
    llm.sleep()
    strike(llm, 3)
    wait_until(lambda: not running(before[2:]))
    assert "lost until wake_up(), because rank 3" in caplog.text
    llm.sleep()  # which the group answers, so it is not busy starting ranks
    assert [rank.pid for rank in llm.ranks()] == before and running(before) == before[:2]
    llm.wake_up()
    after = [rank.pid for rank in llm.ranks()]
    assert after[:2] == before[:2] and running(after) == after and info(llm, "dora").tier == "gpu"
    assert workload(llm, ADAPTERS) == workload(tiny_llm, ADAPTERS)


def test_a_failed_wake_up_leaves_all_asleep_and_can_be_tried_again(llm):
    second = llm._engine.core_client.cores[1]
    expected = llm.generate(PROMPT, GREEDY, "dora")[0].token_ids
    llm.sleep()
    change = second.executor.change_memory

    def no_room(command, check):
        return change(command, check) or "rank 2: no room" * isinstance(command, WakeUp)

    with (
        mock.patch.object(second.executor, "change_memory", no_room),
        pytest.raises(TpRuntimeError, match="still asleep: rank 2: no room"),
    ):
        llm.wake_up()
    assert llm.is_sleeping() and [rank.memory.kv_cache for rank in llm.ranks()] == [0] * 4
    llm.wake_up()
    assert llm.generate(PROMPT, GREEDY, "dora")[0].token_ids == expected


def test_a_group_that_gave_up_is_not_tried_while_they_sleep(ray_session, zoo, monkeypatch):
    monkeypatch.setattr(supervisor, "FIRST_BACKOFF", 0)
    with LLM(zoo.model("llama"), data_parallel_size=2, engine="cpu", max_restarts=1) as llm:
        client = llm._engine.core_client
        with mock.patch.object(client.cores[1]._supervisor, "start", side_effect=RankError("no")) as start:
            strike(llm, 1)
            wait_until(lambda: start.call_count > 2)
            llm.sleep()
            tries = start.call_count
            llm.sleep()
            assert start.call_count == tries
        llm.wake_up()
        wait_until(lambda: client.healthy, timeout=120)


def test_without_restarts_a_death_while_falling_asleep_is_raised_on_waking(ray_session, zoo):
    with LLM(zoo.model("llama"), engine="cpu", max_restarts=0) as llm:
        with sabotage(lambda command: isinstance(command, Sleep), lambda: strike(llm, 0)):
            llm.sleep()
        with pytest.raises(RankError, match=r"rank 0 .* died"):
            llm.wake_up()
    with pytest.raises(TpRuntimeError, match="closed"):
        llm.sleep()


def test_tensorrt_is_refused_by_name(tiny_llm):
    with mock.patch.object(ExecutorConfig, "engine", "tensorrt"), pytest.raises(ConfigError, match="'tensorrt' cannot"):
        tiny_llm.sleep()
    assert not tiny_llm.is_sleeping()
