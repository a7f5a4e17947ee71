"""The GPU engines with 4-bit weights and 16-bit activations, against PEFT on the dequantised weights."""

import pytest
import torch

from tests.support import quantized as q
from tests.support import w4a16 as w
from tests.support.models import ADAPTERS, ALL, random_prompts, token_logprobs, write_adapter
from tp_runtime import LLM, SamplingParams

pytestmark = pytest.mark.gpu
PROMPTS, NAMES = random_prompts([20, 60, 100, 7, *[110] * 8]), [None, *ADAPTERS] * 3


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """On 2 ranks, the second's columns of down_proj start inside a group."""
    return q.write_model(tmp_path_factory.mktemp("model"), 576, 1400)


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, model):
    configs = {name: {"target_modules": ALL} | config for name, config in ADAPTERS.items()}
    return {name: write_adapter(model, tmp_path_factory.mktemp(name), **config) for name, config in configs.items()}


@pytest.mark.parametrize(
    ("dtype", "act_order", "engine", "ranks"),
    [
        ("bfloat16", False, "cuda", 1),
        ("float16", True, "cuda", 1),
        pytest.param("bfloat16", True, "cuda", 2, marks=pytest.mark.nccl),
        ("bfloat16", True, "tensorrt", 1),
    ],
)
def test_mixed_adapters_are_as_accurate_as_peft_in_the_same_dtype(
    ray_session, tmp_path, model, adapters, dtype, act_order, engine, ranks
):
    """One request at a time takes the GEMV, and all the prompts in one step take cuBLAS."""
    folder, weights = w.write_gptq(tmp_path, model, act_order=act_order)
    options = dict(engine=engine, dtype=dtype, max_num_seqs=12, max_num_batched_tokens=1024, max_lora_rank=32)
    params = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True, prompt_logprobs=0)
    with LLM(folder, ranks, num_gpu_blocks_override=64, share_gpus=torch.cuda.device_count() < ranks, **options) as llm:
        for name, adapter in adapters.items():
            llm.load_adapter(name, adapter)
        answers = [llm.generate([PROMPTS[index]], params, name)[0] for index, name in enumerate(NAMES[:4])]
        answers += llm.generate(PROMPTS, params, NAMES)
    for name in NAMES[:4]:
        chosen = [answer for answer, used in zip(answers, NAMES[:4] + NAMES, strict=True) if used == name]
        ours = torch.tensor([value for answer in chosen for value in answer.prompt_logprobs + answer.logprobs])
        narrow, exact = (
            torch.cat([token_logprobs(theirs, answer.prompt_token_ids + answer.token_ids) for answer in chosen])
            for theirs in (
                q.dequantized(model, weights, None, adapters.get(name), getattr(torch, dtype)),
                q.dequantized(model, weights, None, adapters.get(name)),
            )
        )
        print(f"{name}: ours {q.distance(ours, exact):.4f}, PEFT {q.distance(narrow, exact):.4f}")
        assert q.distance(ours, exact) <= 1.5 * q.distance(narrow, exact)
