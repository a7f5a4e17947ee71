"""Several samples of a prompt, and adapters among the KV cache's blocks, on real ranks against PEFT."""

import dataclasses

import pytest
import torch

from tests.support.models import ADAPTERS, random_prompts, token_logprobs
from tp_runtime import LLM, RequestError, SamplingParams
from tp_runtime.core.kv_cache_manager import KVCacheManager
from tp_runtime.loader.memory_pool import MemoryPool

SAMPLED = SamplingParams(max_tokens=5, seed=7, ignore_eos=True)


def assert_pefts(zoo, adapter, answer):
    theirs = token_logprobs(zoo.reference("llama", adapter), answer.prompt_token_ids + answer.token_ids)
    torch.testing.assert_close(torch.tensor(answer.logprobs), theirs[-len(answer.logprobs) :], atol=1e-3, rtol=0)


def test_each_sample_is_what_the_next_seed_gives_alone(tiny_llm, zoo):
    prompts = random_prompts([128, 150], seed=11)
    several, single = tiny_llm.generate(prompts, [dataclasses.replace(SAMPLED, n=3), SAMPLED], ["dora", None])
    alone = tiny_llm.generate([prompts[0]] * 3, [dataclasses.replace(SAMPLED, seed=seed) for seed in (7, 8, 9)], "dora")
    assert [sample.token_ids for sample in several.outputs] == [answer.token_ids for answer in alone]
    assert several.token_ids == alone[0].token_ids != alone[1].token_ids and single.outputs == [single]
    for sample in several.outputs:
        assert_pefts(zoo, "dora", sample)


def test_a_stream_refuses_several_samples(tiny_llm):
    with pytest.raises(RequestError, match="a stream is one answer, but n is 2"):
        tiny_llm.stream([1], SamplingParams(n=2))


@pytest.mark.parametrize(("engine", "ranks"), [("cpu", 2), pytest.param("cuda", 1, marks=pytest.mark.gpu)])
def test_answers_survive_blocks_that_pass_between_adapters_and_requests(ray_session, zoo, monkeypatch, engine, ranks):
    def cramped(config, options, loaded, max_model_len):
        """The largest adapter and one request of 256 tokens fill it."""
        block_bytes = min(rank.block_bytes for rank in loaded)
        total = 4 + -(-500_000 // ranks // block_bytes)
        return MemoryPool(total, range(4, total), block_bytes, 256)

    def lend(manager, blocks, running):
        moved.extend(block for request in running for block in request.block_tables[0] if block in blocks)
        original(manager, blocks, running)

    moved, original = [], KVCacheManager.lend
    monkeypatch.setattr(MemoryPool, "fit", cramped)
    monkeypatch.setattr(KVCacheManager, "lend", lend)
    names = [None, *ADAPTERS, None, *ADAPTERS]
    shared, *own = random_prompts([130, *[40, 3, 62, 100] * len(names)][: 1 + len(names)], seed=3)
    prompts = [shared + prompt if index % 3 != 1 else prompt for index, prompt in enumerate(own)]
    params = [dataclasses.replace(SAMPLED, max_tokens=4 + index % 4 * 6, n=2) for index in range(len(names))]
    options = dict(max_num_seqs=16, max_num_batched_tokens=128, max_loras=1, max_lora_rank=32)
    with LLM(zoo.model("llama"), ranks, engine=engine, dtype="float32", **options) as llm:
        for name, folder in zoo.adapters("llama").items():
            llm.load_adapter(name, folder)
        core = llm._engine.core_client.cores[0]
        # Cached prefixes fill all blocks but the last three, so the first request gets those where adapters go first.
        llm.score(random_prompts([65] * (core.executor.pool.num_blocks - 3), seed=1))
        answers = llm.generate(prompts, params, names)
        assert core.stats().num_adapter_evictions > 0
    assert moved
    for name, answer in zip(names, answers, strict=True):
        for sample in answer.outputs:
            assert_pefts(zoo, name, sample)
