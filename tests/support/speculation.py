"""Random requests whose answers must be the same with and without drafts."""

import random

import pytest

from tp_runtime import SamplingParams, StructuredOutputsParams
from tp_workers.protocol.messages import Forward

SUFFIX = {"method": "suffix"}
_RECORDS = StructuredOutputsParams(regex=r'(\{"name": "[a-c]{1,3}", "size": [0-9]\}, ){3}')
_SETTINGS = (
    dict(temperature=0),
    dict(temperature=0, logprobs=3, prompt_logprobs=0),
    dict(temperature=0.7, top_k=2),
    dict(temperature=1.0, logit_bias={5: 20.0, 6: 17.0}, frequency_penalty=0.1),
    dict(temperature=0, logit_bias={7: 9.0}, repetition_penalty=1.1, presence_penalty=0.2),
    dict(temperature=0, logit_bias={8: 50.0, 9: 90.0}, min_tokens=17, stop_token_ids=[9]),
    dict(temperature=0, logit_bias={64: 50.0}, stop="a" * 13),
    dict(temperature=1.0, structured_outputs=_RECORDS),
    dict(temperature=0, structured_outputs=_RECORDS, logprobs=1),
    dict(temperature=1.0, top_p=0.9),
)


def requests(count, adapters, max_tokens, seed=0):
    """(prompt, params, adapter) for each. A prompt repeats a phrase, as many of a random model's answers then do."""
    generator, made = random.Random(seed), []
    for index in range(count):
        prompt = generator.choices(range(256), k=generator.randint(2, 12)) * generator.randint(1, 9)
        length = generator.randint(max_tokens // 2, max_tokens)
        settings = _SETTINGS[index % len(_SETTINGS)]
        params = SamplingParams(max_tokens=max(length, settings.get("min_tokens", 0)), seed=index, **settings)
        made.append((prompt, params, generator.choice(adapters)))
    return made


def generate(llm, batch):
    return llm.generate(*map(list, zip(*batch, strict=True)))


def assert_same(found, expected, tolerance=1e-4):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.token_ids, ours.text, ours.finish_reason) == (theirs.token_ids, theirs.text, theirs.finish_reason)
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=tolerance)
        assert (ours.prompt_logprobs or []) == pytest.approx(theirs.prompt_logprobs or [], abs=tolerance)
        for our_top, their_top in zip(ours.top_logprobs or (), theirs.top_logprobs or (), strict=True):
            assert list(our_top.values()) == pytest.approx(list(their_top.values()), abs=tolerance)  # ids may tie
        assert theirs.num_accepted_tokens == 0


def carries_drafts(command):
    """Two neighbouring rows of one request run on placeholders."""
    if not isinstance(command, Forward) or max(command.sequences.query_lens) > 1:
        return False
    tokens, tables = command.sequences.tokens, command.sequences.block_tables
    return any(tokens[row] < 0 and tables[row] == tables[row - 1] for row in range(1, len(tokens)))
