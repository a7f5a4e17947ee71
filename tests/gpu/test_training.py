"""Sleeping, and what a trainer gets back, on GPU ranks."""

import dataclasses
import json
import logging

import pytest
import torch
from safetensors.torch import load_file

from tests.support.models import random_prompts
from tp_runtime import LLM, AdapterError, SamplingParams, StructuredOutputsParams

pytestmark = pytest.mark.gpu
GREEDY = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True)
PROMPTS = random_prompts([5, 70, 9])


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=pytest.mark.nccl)])
def llm(request, ray_session, zoo):
    options = dict(engine="cuda", dtype="bfloat16", max_lora_rank=16, max_num_seqs=8, max_num_batched_tokens=128)
    options |= dict(num_gpu_blocks_override=8192, logprobs_mode="processed_logprobs")
    with LLM(zoo.model("llama"), request.param, share_gpus=torch.cuda.device_count() < 2, **options) as llm:
        llm.load_adapter("pinned", zoo.adapters("llama")["partial"], pin=True)
        llm.load_adapter("lora", zoo.adapters("llama")["lora"])
        yield llm


def test_graphs_adapters_and_pins_outlast_sleep(llm, caplog):
    def answers():
        return [
            llm.generate(prompt, GREEDY, name) for prompt, name in zip(PROMPTS, (None, "pinned", "lora"), strict=True)
        ]

    expected, before = answers(), llm.ranks()
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            llm.sleep()
            for awake, asleep in zip(before, llm.ranks(), strict=True):
                print(awake.memory, asleep.memory)
                assert asleep.memory.total < awake.memory.total - awake.memory.kv_cache * 0.9
            llm.wake_up()
            assert {info.name: info.tier for info in llm.adapters()} == {"pinned": "gpu", "lora": "host"}
            assert answers() == expected
    assert caplog.messages == []
    assert [rank.pid for rank in llm.ranks()] == [rank.pid for rank in before]


def test_float32_tensors_on_the_gpu_equal_their_folder(llm, zoo):
    folder = zoo.adapters("llama")["partial"]
    tensors = load_file(folder / "adapter_model.safetensors", "cuda")
    config = json.loads((folder / "adapter_config.json").read_text())
    llm.load_adapter("policy", tensors, config=config)
    assert llm.generate(PROMPTS[0], GREEDY, "policy") == llm.generate(PROMPTS[0], GREEDY, "pinned")
    llm.unload_adapter("policy")
    tensors[key := max(tensors)].view(-1)[3] = torch.nan
    with pytest.raises(AdapterError, match=f"{key} holds NaN"):
        llm.load_adapter("policy", tensors, config=config)


def test_processed_logprobs_sum_to_one_over_what_is_left(llm):
    digits = StructuredOutputsParams(regex="[0-9]+")
    for settings in (dict(top_k=7), dict(top_p=0.3), dict(min_p=0.3), dict(structured_outputs=digits)):
        params = SamplingParams(max_tokens=1, temperature=0.7, logprobs=100, seed=0, n=8, **settings)
        (answer,) = llm.generate(PROMPTS[0], params)
        (whole,) = llm.generate(PROMPTS[0], dataclasses.replace(GREEDY, max_tokens=1, logprobs=100))
        for sample in answer.outputs:
            (reported,) = sample.top_logprobs
            assert reported[sample.token_ids[0]] == sample.logprobs[0]
            assert torch.tensor(list(reported.values())).exp().sum().item() == pytest.approx(1, abs=1e-4)
        if "top_k" in settings:
            raw = torch.tensor(list(whole.top_logprobs[0].values())[:7])
            assert list(reported.values()) == pytest.approx((raw / 0.7).log_softmax(0).tolist(), abs=0.05)
