"""A rank warns when a step has to wait for Triton's compiler, and no traffic makes it."""

import logging

import pytest

from tests.support.models import ALL, random_prompts, write_adapter
from tp_runtime import LLM, SamplingParams, StructuredOutputsParams

pytestmark = pytest.mark.gpu
ADAPTERS = {
    "usual": dict(r=8, target_modules=ALL, use_dora=True),
    "large": dict(r=80, target_modules=ALL),
    "head": dict(r=4, target_modules=["q_proj", "lm_head"]),
    "large-head": dict(r=24, target_modules=["lm_head"]),
}


@pytest.mark.parametrize("quantization", [None, "fp8", "w4a8"])
def test_no_batch_needs_a_new_kernel(ray_session, zoo, tmp_path, caplog, quantization):
    model, mixes = zoo.model("llama"), [[None], ["usual"], [None, "head"], ["head"], ["large-head"], [None, *ADAPTERS]]
    options = dict(quantization=quantization, num_gpu_blocks_override=2048, enable_prefix_caching=False)
    with LLM(model, engine="cuda", dtype="bfloat16", **options) as llm, caplog.at_level(logging.WARNING):
        for name, config in ADAPTERS.items():
            llm.load_adapter(name, write_adapter(model, tmp_path / name, **config))
        for mix in mixes:
            for count, length in ((1, 1), (3, 5), (13, 2), (30, 30), (50, 1), (100, 70), (256, 3), (5, 400)):
                names = [mix[index % len(mix)] for index in range(count)]
                params = SamplingParams(max_tokens=3, temperature=0.5, prompt_logprobs=0 if count == 5 else None)
                assert len(llm.generate(random_prompts([length] * count), params, names)) == count
        digits = SamplingParams(min_p=0.1, structured_outputs=StructuredOutputsParams(regex="[0-9]{3}"))
        for mix in mixes:
            answers = llm.generate(random_prompts([4] * len(mix)), digits, mix)
            assert all(len(answer.text) == 3 and answer.text.isdigit() for answer in answers)
    assert [message for message in caplog.messages if "compile" in message] == []
