"""Requests whose answers must not depend on how they are run."""

import random

from tp_runtime import SamplingParams

_SETTINGS = (
    dict(temperature=0),
    dict(temperature=0.9),
    dict(temperature=0, logprobs=3, repetition_penalty=1.2),
    dict(temperature=0.8, top_p=0.9, top_k=40, logprobs=1),
    dict(temperature=1.0, min_p=0.02, prompt_logprobs=0),
)


def requests(lengths, adapters, vocabulary, max_tokens):
    """(prompt, params, adapter) for each length. Every third prompt is a part of one text, so they share prefixes."""
    generator = random.Random(0)
    text, made = [generator.randrange(vocabulary) for _ in range(max(lengths))], []
    for index, length in enumerate(lengths):
        prompt = [generator.randrange(vocabulary) for _ in range(length)] if index % 3 else text[:length]
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, seed=index, **_SETTINGS[index % len(_SETTINGS)])
        made.append((prompt, params, adapters[index // 2 % len(adapters)]))
    return made


def together(llm, batch):
    """Everything in each answer that must be the same. The order of the top tokens counts too."""
    return [
        (one.token_ids, one.logprobs, [list(top.items()) for top in one.top_logprobs or ()], one.prompt_logprobs)
        for one in llm.generate(*map(list, zip(*batch, strict=True)))
    ]


def alone(llm, batch):
    return [together(llm, [request])[0] for request in batch]
