"""Under `batch_invariant`, each request equals its run alone, bit for bit. Starting a rank also runs its own check."""

import logging
import random
from pathlib import Path

import pytest
import torch

from tests.support.conformance import ADAPTERS, Conformance
from tests.support.faults import PHASES, sabotage, strike
from tests.support.invariance import alone, requests, together
from tests.support.models import VOCABULARY
from tp_runtime import LLM
from tp_runtime.benchmarking.adapters import load_random_adapters

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1800)]
LLAMA_8B = Path(__file__).parents[2] / "benchmarks/shapes/8b"
OPTIONS = dict(engine="cuda", dtype="bfloat16", batch_invariant=True)


def load_adapters(llm, ranks):
    return [None, *(name for rank in ranks for name in load_random_adapters(llm, 1, rank, dora=rank != 32))]


def assert_same(found, expected):
    differing = [index for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)) if ours != theirs]
    assert not differing, f"{len(differing)} of {len(expected)} requests differ"


def assert_invariant(llm, batch, expected, killed_rank):
    """In one batch, then after prefix hits in another order, and then through a replay on new ranks."""
    assert_same(together(llm, batch), expected)
    assert_same(together(llm, batch[::-3]), expected[::-3])
    assert llm._engine.core_client.cores[0].scheduler.kv_cache_manager.num_hit_tokens > 0
    pid = llm.ranks()[killed_rank].pid
    with sabotage(PHASES["decode"], lambda: strike(llm, killed_rank)):
        assert_same(together(llm, batch), expected)
    assert llm.ranks()[killed_rank].pid != pid


def test_200_requests_on_the_8b_shape_equal_their_runs_alone(ray_session, caplog):
    """The ranks of the adapters take each variant of the kernels, and the longer prompts have several segments."""
    generator, ranks = random.Random(0), (8, 16, 32, 64, 80)
    lengths = [1, 505, 1020, 3000, *(int(generator.lognormvariate(4.5, 1.2)) % 2000 + 1 for _ in range(196))]
    options = OPTIONS | dict(load_format="dummy", max_model_len=4096, num_gpu_blocks_override=2048)
    with LLM(LLAMA_8B, enable_prefix_caching=False, **options) as llm, caplog.at_level(logging.WARNING):
        batch = requests(lengths, load_adapters(llm, ranks), vocabulary=128000, max_tokens=16)
        expected = alone(llm, batch)
        assert len({tuple(answer[1]) for answer in expected}) > 190
        assert_same(together(llm, batch), expected)
    assert [message for message in caplog.messages if "compile" in message] == []
    with LLM(LLAMA_8B, max_num_batched_tokens=333, max_num_seqs=48, **options) as llm:
        load_adapters(llm, ranks)
        assert_invariant(llm, batch, expected, killed_rank=0)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma4", "olmo3"])
def test_other_layers_and_processed_logprobs(ray_session, zoo, family):
    options = dict(max_num_batched_tokens=200, max_num_seqs=16, max_lora_rank=32, num_gpu_blocks_override=512)
    with LLM(zoo.model(family), logprobs_mode="processed_logprobs", **OPTIONS, **options) as llm:
        for name, folder in zoo.adapters(family).items():
            llm.load_adapter(name, folder)
        batch = requests(range(1, 400, 17), [None, *zoo.adapters(family)], VOCABULARY, max_tokens=8)
        expected = alone(llm, batch)
        assert_same(together(llm, batch), expected)


def test_the_answers_are_pefts(ray_session, zoo, tmp_path):
    conformance = Conformance(zoo.model("qwen3"), tmp_path)
    conformance.run(1, kill=False, **OPTIONS | dict(dtype="float32"))
    for name in (None, *ADAPTERS):
        torch.testing.assert_close(conformance.ours(name), conformance.theirs(name)[0], rtol=0, atol=1e-3)


@pytest.mark.nccl
@pytest.mark.parametrize("ranks", [2, 3])
def test_a_few_requests_on_nccl_ranks_equal_their_runs_alone(ray_session, zoo, ranks):
    options = dict(max_num_batched_tokens=48, max_num_seqs=8, max_lora_rank=32, num_gpu_blocks_override=512)
    with LLM(zoo.model("llama"), ranks, share_gpus=torch.cuda.device_count() < ranks, **OPTIONS, **options) as llm:
        for name, folder in zoo.adapters("llama").items():
            llm.load_adapter(name, folder)
        batch = requests([130, 5, 40, 70, 9, 1], [None, "lora", "dora"], VOCABULARY, max_tokens=6)
        assert_invariant(llm, batch, alone(llm, batch), killed_rank=1)
