"""Drafts change no answer, on real ranks."""

import pytest

from tests.support.faults import sabotage, strike
from tests.support.models import ADAPTERS
from tests.support.speculation import SUFFIX, assert_same, carries_drafts, generate, requests
from tp_runtime import LLM, ConfigError, SamplingParams, StructuredOutputsParams
from tp_runtime.options import Options


@pytest.fixture(scope="module")
def drafting_llm(ray_session, zoo):
    """`tiny_llm` with drafts, and with so few KV blocks that requests are preempted."""
    options = dict(max_num_batched_tokens=48, max_num_seqs=6, max_model_len=192, num_gpu_blocks_override=5)
    with LLM(zoo.model("llama"), 2, engine="cpu", speculative_config=SUFFIX, **options) as llm:
        for name, folder in zoo.adapters("llama").items():
            llm.load_adapter(name, folder)
        yield llm


def test_answers_are_equal_with_and_without_drafts_and_across_a_killed_rank(tiny_llm, drafting_llm):
    batch = requests(20, [None, *ADAPTERS], max_tokens=60)
    expected, found = generate(tiny_llm, batch), generate(drafting_llm, batch)
    assert_same(found, expected)
    for kind in range(9):  # of settings
        assert sum(answer.num_accepted_tokens for answer in found[kind::10]) > 0
    stats = drafting_llm._engine.core_client.cores[0].stats()
    assert stats.num_preemptions > 0
    assert sum(answer.num_accepted_tokens for answer in found) <= stats.num_accepted_tokens < stats.num_draft_tokens

    with sabotage(carries_drafts, lambda: strike(drafting_llm, 1)) as seen:
        assert_same(generate(drafting_llm, batch[:10]), expected[:10])
    assert seen and drafting_llm._engine.core_client.cores[0].num_restarts == 1


def test_forced_tokens_are_drafts(drafting_llm):
    text = "Quick zephyrs vex a bold wag"
    params = SamplingParams(max_tokens=40, structured_outputs=StructuredOutputsParams(choice=[text]))
    parts = list(drafting_llm.stream([1], params, "partial"))
    assert "".join(part.text for part in parts) == text
    assert sum(part.num_accepted_tokens for part in parts) >= 20


@pytest.mark.parametrize("family", ["gemma4", "gpt_oss"])
def test_with_sliding_windows_shared_kv_and_experts(ray_session, zoo, family):
    batch, answers = requests(6, [None, "lora"], max_tokens=70, seed=1), []
    for config in (None, SUFFIX):
        with LLM(zoo.model(family), engine="cpu", speculative_config=config) as llm:
            llm.load_adapter("lora", zoo.adapters(family)["lora"])
            answers.append(generate(llm, batch))
    assert_same(*answers[::-1])
    assert sum(answer.num_accepted_tokens for answer in answers[1]) > 30


def test_recurrent_layers_are_refused_by_name(zoo):
    with pytest.raises(ConfigError, match="speculative_config cannot be combined with recurrent layers"):
        LLM(zoo.model("qwen3_5"), engine="cpu", speculative_config=SUFFIX)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"method": "eagle"}, "'eagle'.*one of suffix"),
        ({}, "missing required field `method`"),
        (SUFFIX | {"model": "small"}, "unknown field `model`"),
        (SUFFIX | {"num_speculative_tokens": 0}, ">= 1.*num_speculative_tokens"),
        ("suffix", "it takes method"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(config, cause):
    with pytest.raises(ConfigError, match=cause):
        Options.parse({"speculative_config": config})
