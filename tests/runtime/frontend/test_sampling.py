"""Sampling through the public interface, against transformers' logits processors on PEFT's logits."""

import dataclasses
import math
from collections import Counter

import pytest
import torch
import transformers

from tests.support.models import VOCABULARY, all_logprobs, random_prompts, token_logprobs
from tp_runtime import SamplingParams

PROMPT, OTHER = random_prompts([9, 70], seed=5)
DRAWS = 1000


def their_distribution(logprobs, temperature=1.0, top_k=VOCABULARY, top_p=1.0):
    warpers = transformers.TemperatureLogitsWarper(temperature), transformers.TopKLogitsWarper(top_k)
    processors = transformers.LogitsProcessorList([*warpers, transformers.TopPLogitsWarper(top_p)])
    return processors(None, logprobs[None].clone())[0].softmax(0)


def assert_drawn_from(tokens, probabilities):
    """Pearson's test at p = 1e-4, with the tokens that are expected fewer than 5 times in one class."""
    observed, expected = torch.bincount(torch.tensor(tokens), minlength=VOCABULARY), probabilities * len(tokens)
    assert not observed[expected == 0].any()
    assert observed[expected >= 12].all()
    rare = expected < 5
    observed, expected = (torch.cat([counts[~rare], counts[rare].sum()[None]]) for counts in (observed, expected))
    terms = ((observed - expected) ** 2 / expected)[expected > 0]
    assert torch.special.gammaincc(torch.tensor((len(terms) - 1) / 2), terms.sum() / 2) > 1e-4


def greedy_under(reference, prompt, count, change):
    tokens = list(prompt)
    with torch.no_grad():
        for _ in range(count):
            logits = reference(torch.tensor([tokens])).logits[0, -1]
            tokens.append(int(change(logits, tokens[len(prompt) :]).argmax()))
    return tokens[len(prompt) :]


def test_greedy_and_its_equivalents_give_what_transformers_generates(tiny_llm, zoo):
    theirs = zoo.reference("llama", "dora").generate(torch.tensor([PROMPT]), max_new_tokens=12, do_sample=False)
    ways = [dict(temperature=0), dict(top_k=1), dict(top_p=1e-9), dict(temperature=1e-30)]
    answers = tiny_llm.generate([PROMPT] * 4, [SamplingParams(max_tokens=12, **way) for way in ways], "dora")
    assert [answer.token_ids for answer in answers] == [theirs[0, len(PROMPT) :].tolist()] * 4


@pytest.mark.parametrize(
    "settings",
    [dict(temperature=0.5), dict(top_k=7), dict(top_p=0.2), dict(temperature=0.4, top_k=12, top_p=0.7)],
    ids=" ".join,
)
def test_frequencies_follow_transformers_processors(tiny_llm, zoo, settings):
    params = [SamplingParams(max_tokens=1, seed=seed, **settings) for seed in range(DRAWS)]
    tokens = [answer.token_ids[0] for answer in tiny_llm.generate([[7]] * DRAWS, params)]
    logprobs = all_logprobs(zoo.reference("llama"), [7])[-1]
    assert_drawn_from(tokens, their_distribution(logprobs, **settings))
    with pytest.raises(AssertionError):  # the test can tell these settings from none
        assert_drawn_from(tokens, their_distribution(logprobs))


def test_the_draws_at_two_positions_are_independent(tiny_llm):
    params = SamplingParams(max_tokens=2, temperature=20.0, top_k=2, logit_bias={1: 100, 2: 100})
    answers = tiny_llm.generate([[7]] * 200, [dataclasses.replace(params, seed=seed) for seed in range(200)])
    pairs = Counter(tuple(answer.token_ids) for answer in answers)
    assert len(pairs) == 4 and min(pairs.values()) > 25


def test_a_seed_gives_one_answer_whatever_else_is_in_the_batch(tiny_llm):
    ours = SamplingParams(max_tokens=20, temperature=0.9, seed=11, ignore_eos=True)
    (alone,) = tiny_llm.generate(PROMPT, ours, "lora")
    others = [
        SamplingParams(max_tokens=9, top_k=3, top_p=0.5, logprobs=4, prompt_logprobs=1),
        SamplingParams(max_tokens=20, temperature=0, repetition_penalty=1.5, logit_bias={3: 5}),
        dataclasses.replace(ours, seed=12), dataclasses.replace(ours, seed=None), dataclasses.replace(ours, seed=None),
    ]  # fmt: skip
    prompts, adapters = [OTHER, OTHER, *[PROMPT] * 4], ["dora", None, *["lora"] * 4]
    answers = tiny_llm.generate(prompts, [*others, ours], adapters)
    assert answers[-1].token_ids == alone.token_ids
    assert len({tuple(answer.token_ids) for answer in answers[2:]}) == 4


def test_log_probabilities_are_the_models_own_before_any_sampling_setting(tiny_llm, zoo):
    params = SamplingParams(
        max_tokens=8, temperature=0.7, top_k=20, seed=0, logit_bias={4: 3}, frequency_penalty=1, logprobs=5,
        prompt_logprobs=3,
    )  # fmt: skip
    (answer,) = tiny_llm.generate(OTHER, params, "partial")
    tokens, reference = OTHER + answer.token_ids, zoo.reference("llama", "partial")
    ours = answer.prompt_logprobs + answer.logprobs
    assert ours == pytest.approx(token_logprobs(reference, tokens).tolist(), abs=1e-3)
    tops = answer.prompt_top_logprobs + answer.top_logprobs
    assert [len(top) for top in tops] == [3] * (len(OTHER) - 1) + [5] * len(answer.token_ids)
    for top, row in zip(tops, all_logprobs(reference, tokens)[:-1], strict=True):
        assert list(top.values()) == pytest.approx(row.topk(len(top)).values.tolist(), abs=1e-3)
        assert list(top.values()) == pytest.approx(row[list(top)].tolist(), abs=1e-3)
    assert tiny_llm.generate(PROMPT, SamplingParams(max_tokens=1))[0].top_logprobs is None


@pytest.mark.parametrize("penalty", [0.6, 1.8])
def test_the_repetition_penalty_is_transformers(tiny_llm, zoo, penalty):
    settings = dict(max_new_tokens=20, do_sample=False, repetition_penalty=penalty)
    theirs = zoo.reference("llama").generate(torch.tensor([OTHER]), **settings)[0, len(OTHER) :].tolist()
    params = [SamplingParams(max_tokens=20, temperature=0, repetition_penalty=value) for value in (1, penalty)]
    plain, penalised = tiny_llm.generate([OTHER] * 2, params)
    assert penalised.token_ids == theirs != plain.token_ids


def test_presence_and_frequency_penalties_and_the_bias_follow_openais_formula(tiny_llm, zoo):
    bias = {OTHER[0]: 5.0, 11: 5.5, 12: 4.5}
    cases = [(0, 0), (1.5, 0), (0, 0.7), (-1, 0.4)]
    params = [
        SamplingParams(
            max_tokens=16,
            temperature=0,
            ignore_eos=True,
            logit_bias=bias,
            presence_penalty=one,
            frequency_penalty=other,
        )
        for one, other in cases
    ]
    answers = tiny_llm.generate([OTHER] * len(cases), params)
    assert len({tuple(answer.token_ids) for answer in answers}) == len(cases)
    for (presence, frequency), answer in zip(cases, answers, strict=True):

        def change(logits, generated, presence=presence, frequency=frequency):
            counts = torch.bincount(torch.tensor(generated, dtype=torch.long), minlength=VOCABULARY)
            logits[list(bias)] += torch.tensor(list(bias.values()))
            return logits - presence * (counts > 0) - frequency * counts

        assert answer.token_ids == greedy_under(zoo.reference("llama"), OTHER, 16, change)


def test_extreme_settings_still_give_tokens(tiny_llm):
    extremes = [
        dict(temperature=1000), dict(top_k=2**62), dict(seed=-(10**30)), dict(logprobs=100),
        dict(logit_bias=dict.fromkeys(range(VOCABULARY), -100)), dict(top_p=5e-324),
        dict(repetition_penalty=0.01, temperature=1e-9),
    ]  # fmt: skip
    params = [SamplingParams(max_tokens=3, ignore_eos=True, **extreme) for extreme in extremes]
    for answer in tiny_llm.generate([PROMPT] * len(params), params):
        assert len(answer.token_ids) == 3 and all(0 <= token < VOCABULARY for token in answer.token_ids)
        assert all(map(math.isfinite, answer.logprobs))
