"""Whatever is loaded, replaced, unloaded, evicted or cancelled around a request, it gets the answer it would alone."""

import functools
import gc
import shutil
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from tests.support.models import ADAPTERS, random_prompts
from tp_runtime import SamplingParams, UnknownAdapterError
from tp_workers.protocol.adapter_messages import Commit, Stage

STEM, TAIL = random_prompts([120, 6])
PROMPTS = [STEM, STEM[:70] + TAIL, TAIL]  # two share a block, and one outgrows its blocks
LONGEST = 16
NAMES, WEIGHTS = st.sampled_from("xyz"), st.sampled_from(list(ADAPTERS))


def greedy(tokens):
    return SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)


def test_every_answer_is_that_of_the_request_alone_and_nothing_leaks(cramped, tiny_llm, zoo, monkeypatch):
    (llm, tenants), folders, seen = cramped, zoo.adapters("llama"), Counter()
    registry, scheduler = llm._engine.adapter_registry, llm._engine.core_client.cores[0].scheduler
    adapter_manager, send, slot_ranks = scheduler.adapter_manager, scheduler.adapter_manager._send, {}
    for name, folder in folders.items():
        shutil.copytree(folder, tenants / name)

    def watch(command):
        if isinstance(command, Commit):
            rank = next(held.description.rank for held in adapter_manager._entries if held.number == command.version)
            seen["a slot that held a larger rank"] += slot_ranks.get(command.adapter_slot, 0) > rank
            seen["a swap beside running requests"] += command.adapter_slot in slot_ranks and bool(scheduler.running)
            slot_ranks[command.adapter_slot] = rank
        seen["a return from host memory"] += isinstance(command, Stage) and not command.path
        send(command)

    monkeypatch.setattr(adapter_manager, "_send", watch)

    @functools.cache
    def alone(weights, prompt):
        return tiny_llm.generate([PROMPTS[prompt]], greedy(LONGEST), weights)[0]

    def check(parts, weights, prompt):
        ids, logprobs = ([x for part in parts for x in getattr(part, name)] for name in ("token_ids", "logprobs"))
        assert ids == alone(weights, prompt).token_ids[: len(ids)]
        assert logprobs == pytest.approx(alone(weights, prompt).logprobs[: len(ids)], abs=1e-4)

    class Tenants(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.loaded, self.streams = {}, []
            self.load("x", "dora")
            self.load("y", "lora")

        @rule(name=NAMES, weights=WEIGHTS)
        def load(self, name, weights):
            seen["a replacement in use"] += name in self.loaded and registry.get(name) in adapter_manager.demand
            llm.load_adapter(name, folders[weights], replace=name in self.loaded)
            self.loaded[name] = weights

        @rule(name=NAMES)
        def unload(self, name):
            if self.loaded.pop(name, None):
                llm.unload_adapter(name)
            with pytest.raises(UnknownAdapterError):
                llm.stream(TAIL, greedy(1), name)

        @rule(picks=st.lists(st.tuples(NAMES, st.integers(0, 2)), min_size=1, max_size=3))
        def start(self, picks):
            for name, prompt in picks:
                stream = llm.stream(PROMPTS[prompt], greedy(LONGEST), name if name in self.loaded else None)
                self.streams.append((stream, [next(stream)], self.loaded.get(name), prompt))

        @rule(name=NAMES, weights=WEIGHTS, prompt=st.integers(0, 2))
        def replace_under_a_request(self, name, weights, prompt):
            self.start([(name, prompt)])
            self.load(name, weights)
            self.start([(name, prompt)])

        @rule(picks=st.lists(st.tuples(WEIGHTS, st.integers(0, 2)), min_size=2, max_size=4))
        def evict(self, picks):
            answers = llm.generate([PROMPTS[prompt] for _, prompt in picks], greedy(2), [name for name, _ in picks])
            for answer, pick in zip(answers, picks, strict=True):
                check([answer], *pick)

        @precondition(lambda self: self.streams)
        @rule()
        def cancel(self):
            stream, *answer = self.streams.pop()
            seen["a cancellation"] += bool(scheduler.running)
            stream.close()
            check(*answer)

        def teardown(self):
            while self.streams:
                stream, parts, *request = self.streams.pop()
                parts += stream
                assert len(parts) == LONGEST
                check(parts, *request)
            for name in (*self.loaded, *folders):
                llm.unload_adapter(name)
            assert scheduler.kv_cache_manager.num_free_blocks == scheduler.kv_cache_manager.num_blocks
            assert (len(adapter_manager.free_slots), adapter_manager.gpu_bytes, adapter_manager.host_bytes) == (2, 0, 0)
            assert not adapter_manager.demand

    limits = settings(
        max_examples=6, stateful_step_count=16, deadline=None, database=None, phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )  # fmt: skip
    reused, evictions = scheduler.kv_cache_manager.num_hit_tokens, adapter_manager.evictions
    run_state_machine_as_test(seed(0)(Tenants), settings=limits)
    assert len(seen) == 5 and all(seen.values()), seen
    assert scheduler.kv_cache_manager.num_hit_tokens > reused and adapter_manager.evictions > evictions
    gc.collect()
    assert not list(Path(registry._disk._folder).glob("adapter-*"))
