"""Ranks, placement groups and temporary folders go when their owner does."""

import asyncio
import contextlib
import gc
import os
import threading

import pytest
import ray

from tests.support.faults import running
from tests.support.serving import wait_until
from tp_runtime import LLM, AsyncLLM, SamplingParams, TpRuntimeError
from tp_runtime.executor.lifetime import close_with, wait_for_dropped
from tp_runtime.frontend.output_processor import OutputProcessor
from tp_runtime.toolkit import Session

PARAMS = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True)


def placement_groups():
    return {key for key, group in ray.util.placement_group_table().items() if group["state"] != "REMOVED"}


def belongings(llm):
    return [rank.pid for rank in llm.ranks()], llm._engine.core_client.cores[0]._supervisor.folder


@pytest.fixture
def all_gone(ray_session):
    """Says whether these processes and this folder, and every placement group of this test, are gone."""
    before = placement_groups()
    return lambda pids, folder: not running(pids) and not folder.exists() and placement_groups() <= before


def test_a_dropped_llm_ends_once_its_stream_has_been_read(zoo, tiny_llm, all_gone):
    llm = LLM(zoo.model("llama"), engine="cpu")
    held, stream = belongings(llm), llm.stream([1, 2], PARAMS)
    first = next(stream)
    del llm
    gc.collect()
    wait_for_dropped()
    assert running(held[0]) and held[1].exists()
    tokens = [token for part in (first, *stream) for token in part.token_ids]
    wait_for_dropped()
    assert all_gone(*held)
    assert tokens == tiny_llm.generate([1, 2], PARAMS)[0].token_ids


def test_a_dropped_async_llm_ends_though_its_last_request_failed(all_gone, zoo, monkeypatch):
    async def fail(llm):
        with pytest.raises(TpRuntimeError, match="bug"):
            await llm.generate([1, 2], PARAMS)
        return belongings(llm)

    monkeypatch.setattr(OutputProcessor, "_add_token", lambda *_: {}["bug"])
    held = asyncio.run(fail(AsyncLLM(zoo.model("llama"), engine="cpu")))
    gc.collect()
    wait_for_dropped()
    assert all_gone(*held)


def test_a_dropped_toolkit_session_gives_back_its_placement_group(ray_session):
    before, session = placement_groups(), Session(engine="cpu")
    (group,) = placement_groups() - before
    del session
    wait_for_dropped()
    assert group not in placement_groups()


def test_an_owner_may_be_collected_on_a_thread_that_closing_waits_for():
    owners, closed, resources = [threading.Event()], threading.Event(), contextlib.ExitStack()
    engine_core = threading.Thread(target=owners.clear)
    resources.callback(closed.set)
    resources.callback(engine_core.join)
    close_with(owners[0], resources)
    engine_core.start()
    assert closed.wait(60)


@pytest.mark.parametrize("ending", ["out of scope", "ray.kill"])
def test_an_actor_that_never_closes_its_llm_leaves_nothing(all_gone, zoo, ending):
    @ray.remote(num_cpus=0)
    class Stage:
        def __init__(self, model):
            self.llm = LLM(model, engine="cpu")

        def describe(self):
            return os.getpid(), *belongings(self.llm)

    stage = Stage.remote(zoo.model("llama"))
    owner, ranks, folder = ray.get(stage.describe.remote())
    assert not all_gone([], folder)
    if ending == "out of scope":
        del stage
    else:
        ray.kill(stage)
    wait_until(lambda: all_gone([owner, *ranks], folder))
