"""Quantised weights, experts and recurrent states give the same answers after `sleep()`."""

import pytest

from tests.support.models import random_prompts
from tests.support.w4a16 import write_gptq
from tp_runtime import LLM, SamplingParams

PARAMS = SamplingParams(max_tokens=3, temperature=0, ignore_eos=True, prompt_logprobs=0)


@pytest.mark.parametrize(("family", "quantization"), [("llama", "w4a8"), ("llama", "gptq"), ("qwen3_5_moe", "fp8")])
def test_answers_are_the_same_after_waking(ray_session, zoo, tmp_path, family, quantization):
    model, prompts = zoo.model(family), random_prompts([40, 9])
    if quantization == "gptq":
        (model, _), quantization = write_gptq(tmp_path, model, 64), None
    with LLM(model, engine="cpu", quantization=quantization) as llm:
        llm.load_adapter("dora", zoo.adapters(family)["dora"], pin=True)
        before = llm.generate(prompts, PARAMS, ["dora", None])
        llm.sleep()
        assert [rank.memory.kv_cache for rank in llm.ranks()] == [0]
        llm.wake_up()
        for new, old in zip(llm.generate(prompts, PARAMS, ["dora", None]), before, strict=True):
            assert new.token_ids == old.token_ids
            assert new.prompt_logprobs + new.logprobs == pytest.approx(old.prompt_logprobs + old.logprobs, abs=1e-5)
