"""4-bit checkpoints, against transformers and PEFT on the dequantised weights."""

import pytest
import torch

from tests.support import quantized as q
from tests.support import w4a16 as w
from tests.support.faults import PHASES, sabotage, strike
from tests.support.models import ADAPTERS, FAMILIES, all_logprobs, load, random_prompts, token_logprobs
from tp_runtime import LLM, SamplingParams

NAMES, PROMPTS = [None, *ADAPTERS], random_prompts([20, 60, 100, 7])


@pytest.mark.parametrize(("family", "ranks"), [("llama", 2), ("phi3", 3)])
def test_mixed_adapters_on_uneven_ranks_and_through_a_dead_one(ray_session, zoo, tmp_path, family, ranks):
    original, adapters = zoo.model(family), zoo.adapters(family)
    folder, real = w.write_gptq(tmp_path, original, 64, act_order=family == "llama")
    params = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True, prompt_logprobs=0)
    with LLM(folder, ranks, engine="cpu", max_num_batched_tokens=64) as llm:
        for name, adapter in adapters.items():
            llm.load_adapter(name, adapter)
        with sabotage(PHASES["decode"], lambda: family == "llama" and strike(llm, 1)):
            answers = llm.generate(PROMPTS, params, NAMES)
    for name, answer in zip(NAMES, answers, strict=True):
        theirs = q.dequantized(original, real, adapter=adapters.get(name))
        expected = token_logprobs(theirs, answer.prompt_token_ids + answer.token_ids)
        torch.testing.assert_close(torch.tensor(answer.prompt_logprobs + answer.logprobs), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_loads_with_all_its_linear_layers_in_4_bits(zoo, tmp_path, family):
    folder, real = w.write_gptq(tmp_path, zoo.model(family), 32)
    theirs = all_logprobs(q.dequantized(zoo.model(family), real), PROMPTS[1])
    torch.testing.assert_close(q.local_logprobs(folder, PROMPTS[1]), theirs, rtol=0, atol=1e-3)


def test_the_fused_graph_agrees_with_the_unfused(kernel_device, zoo, tmp_path):
    folder, _ = w.write_gptq(tmp_path, zoo.model("llama"), 64)
    fused, unfused = (q.local_logprobs(folder, PROMPTS[3], engine, kernel_device) for engine in ("cuda", "cpu"))
    torch.testing.assert_close(fused, unfused, rtol=0, atol=1e-3)


def test_quantising_at_load_rounds_to_the_nearest_of_16_levels_on_any_number_of_ranks(tmp_path):
    original, rounded = q.write_model(tmp_path, 200, 300), {}
    for name, module in q.linears(load(original)).items():
        rounded[name] = torch.cat([q.w4a8_channels(group)[1] for group in module.weight.data.split(128, 1)], 1)
    for ranks in (1, 3):
        torch.testing.assert_close(q.held_weights(original, ranks, quantization="w4a16"), rounded)
