"""Prompts past every CUDA graph and far past the window, with cache entries of several blocks."""

import pytest
import torch

from tests.support.models import FAMILIES, load, random_model, random_prompts, tiny_config, token_logprobs
from tp_runtime import LLM, SamplingParams

pytestmark = pytest.mark.gpu
_SLIDING, _LINEAR, _FULL = "sliding_attention", "linear_attention", "full_attention"
_LAYERS = {
    "gemma4": dict(layer_types=[*[_SLIDING] * 4, _FULL, _SLIDING, _FULL], sliding_window=300),
    "qwen3_5": dict(layer_types=[_LINEAR, _LINEAR, _FULL, _LINEAR], head_dim=16),
}


@pytest.mark.parametrize("family", _LAYERS)
def test_prefill_decoding_and_prefix_hits_agree_with_transformers(ray_session, tmp_path, family):
    kind, settings = FAMILIES[family]
    settings = settings | _LAYERS[family] | dict(max_position_embeddings=8192)
    random_model(tiny_config(kind, **settings | dict(num_hidden_layers=len(settings["layer_types"])))).save_pretrained(
        tmp_path
    )
    shared, *endings = random_prompts([4500, 3, 70, 200, 9])
    params = SamplingParams(max_tokens=140, temperature=0, ignore_eos=True)
    options = dict(dtype="bfloat16", max_num_batched_tokens=2048, max_num_seqs=4, max_lora_rank=16)
    with LLM(tmp_path, num_gpu_blocks_override=512, **options) as llm:
        core = llm._engine.core_client.cores[0]
        assert max(group.width for group in llm._engine.executor_config.limits.groups) > 1
        answers = llm.generate([shared + ending for ending in endings], params)
        answers += llm.generate([answers[2].prompt_token_ids + answers[2].token_ids], params)
        assert core.scheduler.kv_cache_manager.num_hit_tokens > 4 * 4000
    ours = torch.tensor([answer.logprobs for answer in answers])
    exact, rounded = (
        torch.stack(
            [torch.as_tensor(token_logprobs(model, one.prompt_token_ids + one.token_ids))[-140:] for one in answers]
        )
        for model in (load(tmp_path, dtype, "cuda") for dtype in (torch.float32, torch.bfloat16))
    )
    errors, theirs = ((values - exact).square().mean(1).sqrt() for values in (ours, rounded))
    print(f"{family}: root mean square errors {errors.tolist()}, transformers' {theirs.tolist()}")
    assert errors.max() <= 2 * theirs.max()
