"""Drafts change no answer on the decode kernels, inside CUDA graphs."""

import pytest
import torch

from tests.support.faults import sabotage, strike
from tests.support.speculation import SUFFIX, assert_same, carries_drafts, generate, requests
from tp_runtime import LLM

pytestmark = pytest.mark.gpu
OPTIONS = dict(max_num_batched_tokens=128, max_num_seqs=8, max_lora_rank=32, num_gpu_blocks_override=64)
NAMES = [None, "lora", "dora"]


def start(zoo, family, ranks=1, **options):
    llm = LLM(zoo.model(family), ranks, share_gpus=torch.cuda.device_count() < ranks, **OPTIONS, **options)
    for name in NAMES[1:]:
        llm.load_adapter(name, zoo.adapters(family)[name])
    return llm


@pytest.mark.parametrize(
    ("family", "engine"), [("llama", "cuda"), ("llama", "tensorrt"), ("gemma4", "cuda"), ("gpt_oss", "cuda")]
)
def test_in_float32_answers_are_those_of_the_cpu_engine_without_drafts(ray_session, zoo, family, engine):
    batch = requests(20 if family == "llama" else 6, NAMES, max_tokens=150)
    with start(zoo, family, engine="cpu") as llm:
        expected = generate(llm, batch)
    with start(zoo, family, engine=engine, dtype="float32", speculative_config=SUFFIX) as llm:
        found = generate(llm, batch)
    assert_same(found, expected, tolerance=1e-3)
    assert sum(answer.num_accepted_tokens for answer in found) > 50


@pytest.mark.parametrize(("ranks", "max_tokens"), [(1, 150), pytest.param(2, 30, marks=pytest.mark.nccl)])
def test_with_batch_invariant_they_are_equal_bit_for_bit_also_across_a_killed_rank(ray_session, zoo, ranks, max_tokens):
    batch, options = requests(20 // ranks, NAMES, max_tokens), dict(dtype="bfloat16", batch_invariant=True)
    with start(zoo, "llama", ranks, **options) as llm:
        expected = generate(llm, batch)
    with (
        start(zoo, "llama", ranks, speculative_config=SUFFIX, **options) as llm,
        sabotage(carries_drafts, lambda: strike(llm, ranks - 1)) as seen,
    ):
        found = generate(llm, batch)
    assert seen and found == expected
    assert sum(answer.num_accepted_tokens for answer in found) > max_tokens
