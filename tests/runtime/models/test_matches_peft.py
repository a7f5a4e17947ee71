"""Float32 on CPU ranks against transformers and PEFT."""

import pytest
import torch

from tests.support.models import ADAPTERS, all_logprobs, random_prompts, token_logprobs
from tp_runtime import LLM, SamplingParams

NAMES = [None, *ADAPTERS] * 2
PROMPTS = random_prompts([1, 60, 130, 7, 63, 64, 2, 100])


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mistral"])
def test_a_mixed_batch_with_chunked_prefill_and_preemption(ray_session, zoo, family, ranks):
    family = "llama-tied" if (family, ranks) == ("llama", 3) else family
    with LLM(zoo.model(family), ranks, engine="cpu", max_num_batched_tokens=50, num_gpu_blocks_override=4) as llm:
        for name, folder in zoo.adapters(family).items():
            llm.load_adapter(name, folder)
        params = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True, prompt_logprobs=0)
        answers = llm.generate(PROMPTS, params, NAMES)
        scheduler = llm._engine.core_client.cores[0].scheduler
        assert scheduler.num_preemptions > 0
        assert scheduler.kv_cache_manager.num_free_blocks == 4
    for prompt, name, answer in zip(PROMPTS, NAMES, answers, strict=True):
        theirs, tokens = zoo.reference(family, name), prompt + answer.token_ids
        ours = torch.tensor(answer.prompt_logprobs + answer.logprobs)
        torch.testing.assert_close(ours, token_logprobs(theirs, tokens), atol=1e-3, rtol=0)
        assert answer.token_ids == all_logprobs(theirs, tokens)[len(prompt) - 1 : -1].argmax(1).tolist()


def test_the_adapters_change_the_answer_by_far_more_than_the_tolerance(zoo):
    base = token_logprobs(zoo.reference("llama"), PROMPTS[1])
    for name in ADAPTERS:
        assert (token_logprobs(zoo.reference("llama", name), PROMPTS[1]) - base).abs().max() > 0.1
