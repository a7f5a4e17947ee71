"""A NCCL rank dies in mid-generation."""

import time

import pytest
import torch

from tests.support.faults import running, sabotage, strike
from tests.support.models import SMOL
from tp_runtime import LLM, SamplingParams
from tp_workers.protocol.messages import Forward


def recover(**options):
    """Prints the seconds from the kill to the first token of the new ranks."""
    params, prompt = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True), "1, 2, 3, 4, 5, 6,"
    with LLM(SMOL, 2, max_lora_rank=16, **options) as llm:
        (expected,) = llm.generate(prompt, params)
        before, killed, resumed, tokens = llm.ranks(), [], [], []
        third = len(expected.prompt_token_ids) + 3

        def kill():
            strike(llm, 1)
            killed.append(time.monotonic())

        with sabotage(
            lambda step: isinstance(step, Forward) and step.sequences.num_computed_tokens == [third],
            kill,
            rank=1,
        ):
            for part in llm.stream(prompt, params):
                tokens += part.token_ids
                if llm.ranks()[1].pid != before[1].pid:
                    resumed.append(time.monotonic())
        print(f"\ngenerating again {resumed[0] - killed[0]:.1f} s after the kill, on {before[1].device}")
        for old, new in zip(before, llm.ranks(), strict=True):
            print(f"rank {old.rank}: a KV cache of {old.memory.kv_cache} bytes before and {new.memory.kv_cache} after")
        assert tokens == expected.token_ids
        assert not running(rank.pid for rank in before)


@pytest.mark.gpu
@pytest.mark.nccl
def test_generation_goes_on_after_one_of_two_ranks_is_killed(ray_session):
    recover(engine="cuda", share_gpus=torch.cuda.device_count() < 2, gpu_memory_utilization=0.2)
