"""Quantising at load, against PEFT on the dequantised weights."""

import pytest
import torch
import transformers

from tests.support import quantized as q
from tests.support.models import ADAPTERS, all_logprobs, load, random_prompts, token_logprobs
from tp_runtime import LLM

NAMES = [None, *ADAPTERS] * 2
PROMPTS = random_prompts([20, 60, 130, 7, 63, 64, 2, 100])


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("quantization", q.AT_LOAD)
def test_a_mixed_batch_matches_up_to_activation_rounding(ray_session, zoo, quantization, ranks):
    model, adapters = zoo.model("llama"), zoo.adapters("llama")
    route = "overlapped" if quantization == "fp8" else "auto"
    with LLM(model, ranks, engine="cpu", quantization=quantization, fp8_route=route) as llm:
        for name, folder in adapters.items():
            llm.load_adapter(name, folder)
        llm.score(PROMPTS, NAMES)  # once the adapters are on the ranks, the prompts share one step
        scores = llm.score(PROMPTS, NAMES)
    weights, rounding = q.rounded_weights(model, quantization), q.input_rounding(model, quantization, ranks)
    for name in NAMES[:4]:
        chosen = [index for index, used in enumerate(NAMES) if used == name]
        ours = torch.tensor([score for index in chosen for score in scores[index]])
        rounded, exact = (
            torch.cat([token_logprobs(theirs, PROMPTS[index]) for index in chosen])
            for theirs in (q.dequantized(model, weights, how, adapters.get(name)) for how in (rounding, None))
        )
        assert q.distance(ours, exact) < 1.2 * q.distance(rounded, exact)
        assert (ours - rounded).abs().median() < 0.1 * q.distance(rounded, exact)


@pytest.mark.parametrize("quantization", q.AT_LOAD)
def test_weights_do_not_depend_on_the_number_of_ranks(tmp_path, quantization):
    model = q.write_model(tmp_path, 200, 300)
    for ranks in (1, 2, 3, 4):
        held = q.held_weights(model, ranks, quantization=quantization)
        torch.testing.assert_close(held, q.rounded_weights(model, quantization))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("quantization", q.AT_LOAD)
def test_the_cpu_engine_works_in_16_bits(zoo, quantization, dtype):
    model = zoo.model("qwen2")
    weights, rounding = q.rounded_weights(model, quantization), q.input_rounding(model, quantization, 1)
    exact = all_logprobs(q.dequantized(model, weights), PROMPTS[1])
    theirs = all_logprobs(q.dequantized(model, weights, rounding, dtype=getattr(torch, dtype)), PROMPTS[1])
    ours = q.local_logprobs(model, PROMPTS[1], quantization=quantization, dtype=dtype)
    assert q.distance(ours, exact) < 1.3 * q.distance(theirs, exact)


class RoundedCache(transformers.DynamicCache):
    def update(self, keys, values, *arguments, **named):
        return super().update(q.fp8(keys, 1).float(), q.fp8(values, 1).float(), *arguments, **named)


def test_an_fp8_cache_matches_transformers_with_the_same_rounding(zoo):
    model, tokens = zoo.model("qwen3"), PROMPTS[7]
    with torch.no_grad():
        rounded = load(model)(torch.tensor([tokens]), past_key_values=RoundedCache()).logits[0].log_softmax(1)
    ours = q.local_logprobs(model, tokens, kv_cache_dtype="fp8")
    assert q.distance(ours, rounded) < 0.05 * q.distance(rounded, all_logprobs(load(model), tokens))
    assert q.shards(model, 1)[0].cache_specs[0].dtype == "float32"


@pytest.mark.parametrize(("quantization", "limit"), [("fp8", 9.3e9), ("w4a8", 6e9), ("w4a8-g128", 6e9)])
def test_the_size_of_the_8b_shapes_weights(request, quantization, limit):
    checkpoint = q.Checkpoint.open(request.config.rootpath / "benchmarks/shapes/8b", dummy=True)
    (shard,) = q.describe_shards(checkpoint, q.Options(quantization=quantization), "cuda")
    assert shard.weight_bytes <= limit
