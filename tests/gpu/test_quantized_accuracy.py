"""The GPU engines with quantised weights, against PEFT on the dequantised ones."""

from pathlib import Path

import pytest
import torch

from tests.support import quantized as q
from tests.support.local import LocalRank
from tests.support.models import ADAPTERS, ALL, random_prompts, token_logprobs, write_adapter
from tp_runtime import LLM, SamplingParams

pytestmark = pytest.mark.gpu
PROMPTS, NAMES = random_prompts([20, 60, 100, 7, 63, 64, 2, 90]), [None, *ADAPTERS] * 2


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """On 2 ranks, the second's columns of down_proj start inside a group."""
    return q.write_model(tmp_path_factory.mktemp("model"), 576, 1400)


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, model):
    configs = {name: {"target_modules": ALL} | config for name, config in ADAPTERS.items()}
    return {name: write_adapter(model, tmp_path_factory.mktemp(name), **config) for name, config in configs.items()}


@pytest.mark.parametrize(
    ("quantization", "route", "engine", "ranks"),
    [
        *((scheme, "auto", "cuda", 1) for scheme in q.AT_LOAD),
        *(("fp8", route, "cuda", 1) for route in ("low-latency", "general", "dequantize")),
        pytest.param("fp8", "overlapped", "cuda", 2, marks=pytest.mark.nccl),
        pytest.param("w4a8-g128", "auto", "cuda", 2, marks=pytest.mark.nccl),
        ("fp8", "auto", "tensorrt", 1),
        ("w4a8", "auto", "tensorrt", 1),
    ],
)
def test_mixed_adapters_are_as_accurate_as_peft_with_the_same_rounding(
    ray_session, model, adapters, quantization, route, engine, ranks
):
    options = dict(engine=engine, dtype="bfloat16", quantization=quantization, fp8_route=route, max_num_seqs=8)
    options |= dict(share_gpus=torch.cuda.device_count() < ranks, max_num_batched_tokens=512, max_lora_rank=32)
    params = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True, prompt_logprobs=0)
    with LLM(model, ranks, num_gpu_blocks_override=64, **options) as llm:
        for name, folder in adapters.items():
            llm.load_adapter(name, folder)
        answers = llm.generate(PROMPTS[:4], params, NAMES[:4]) + llm.generate(PROMPTS, params, NAMES)
    weights, rounding = q.rounded_weights(model, quantization), q.input_rounding(model, quantization, ranks)
    for name in NAMES[:4]:
        chosen = [answer for answer, used in zip(answers, NAMES[:4] + NAMES, strict=True) if used == name]
        ours = torch.tensor([value for answer in chosen for value in answer.prompt_logprobs + answer.logprobs])
        rounded, exact = (
            torch.cat([token_logprobs(theirs, answer.prompt_token_ids + answer.token_ids) for answer in chosen])
            for theirs in (
                q.dequantized(model, weights, rounding, adapters.get(name), torch.bfloat16),
                q.dequantized(model, weights, None, adapters.get(name)),
            )
        )
        print(f"{name}: ours {q.distance(ours, exact):.4f}, PEFT {q.distance(rounded, exact):.4f}")
        assert q.distance(ours, exact) <= 1.5 * q.distance(rounded, exact)


@pytest.mark.parametrize(("quantization", "limit"), [("fp8", 9.3e9), ("w4a8", 6e9), ("w4a8-g128", 6e9), ("w4a16", 6e9)])
def test_the_8b_model_is_never_whole_in_16_bits(quantization, limit):
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    shape = Path(__file__).parents[2] / "benchmarks/shapes/8b"
    rank = LocalRank(shape, torch.device("cuda"), blocks=1, load_format="dummy", quantization=quantization)
    held, peak = torch.cuda.memory_allocated() - before, torch.cuda.max_memory_allocated() - before
    print(f"weights {rank.build.shard.weight_bytes / 1e9:.2f} GB, held {held / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB")
    assert held <= limit
    assert peak <= limit + 1.5e9
