"""The official client against a real server on 2 CPU ranks."""

import openai
import pytest
import torch

from tests.support.models import EOS, all_logprobs, byte_tokenizer
from tp_runtime import SamplingParams

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

PROMPT = "Grüße, ☃"
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello\nthere"}]
GREEDY = dict(max_tokens=10, temperature=0)
IDS = {"return_token_ids": True}


def test_models_lists_the_base_and_its_adapters(server):
    cards = {card.id: card for card in server.client.models.list()}
    assert {"base", "lora", "dora", "partial"} <= cards.keys()
    assert (cards["base"].parent, cards["dora"].parent, cards["base"].max_model_len) == (None, "base", 512)
    assert server.client.models.retrieve("dora") == cards["dora"]
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("some/other")


@pytest.mark.parametrize("adapter", [None, "lora", "dora"])
def test_the_model_name_picks_the_adapter_and_the_answer_is_pefts(server, zoo, adapter):
    reply = server.client.completions.create(
        model=adapter or "base", prompt=PROMPT, echo=True, logprobs=3, extra_body=IDS, **GREEDY
    )
    (choice,), tokenizer = reply.choices, byte_tokenizer()
    prompt = tokenizer.encode(PROMPT)
    tokens = prompt + choice.token_ids
    theirs = all_logprobs(zoo.reference("llama", adapter), tokens)[:-1]
    assert choice.token_ids == theirs[len(prompt) - 1 :].argmax(1).tolist()
    assert choice.text == tokenizer.decode(tokens, skip_special_tokens=True)
    assert (reply.model, reply.object, choice.finish_reason) == (adapter or "base", "text_completion", "length")
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (len(prompt), 10, len(tokens))
    table = choice.logprobs
    assert table.token_logprobs[0] is None and table.top_logprobs[0] is None
    assert table.token_logprobs[1:] == pytest.approx(theirs[range(len(theirs)), tokens[1:]].tolist(), abs=1e-3)
    tops = torch.tensor([sorted(top.values(), reverse=True)[:3] for top in table.top_logprobs[1:]])
    torch.testing.assert_close(tops, theirs.topk(3).values, atol=1e-3, rtol=0)
    assert table.tokens[:5] == ["G", "r", "bytes:\\xc3", "bytes:\\xbc", "bytes:\\xc3"]
    assert table.text_offset[: len(prompt) + 1] == [0, 1, 2, 2, 3, 3, 4, 5, 6, 7, 7, 7, 8]


def test_echo_with_no_new_tokens_scores_the_prompt(server, tiny_llm):
    reply = server.client.completions.create(model="lora", prompt=["abc", "d"], echo=True, logprobs=0, max_tokens=0)
    assert [choice.text for choice in reply.choices] == ["abc", "d"]
    assert reply.choices[0].logprobs.token_logprobs[1:] == pytest.approx(tiny_llm.score("abc", "lora")[0], abs=1e-4)
    assert reply.choices[1].logprobs.token_logprobs == [None]
    assert reply.usage.completion_tokens == 0


def test_n_choices_for_each_token_id_prompt_with_a_seed(server, tiny_llm):
    prompts = [[1, 2, 3], [4, 5]]
    reply = server.client.completions.create(model="dora", prompt=prompts, n=2, seed=7, max_tokens=8, extra_body=IDS)
    params = [SamplingParams(max_tokens=8, seed=seed) for seed in (7, 8, 7, 8)]
    expected = tiny_llm.generate([prompts[0]] * 2 + [prompts[1]] * 2, params, "dora")
    numbered = [(choice.index, choice.token_ids) for choice in reply.choices]
    assert numbered == list(enumerate(answer.token_ids for answer in expected))
    assert len({tuple(choice.token_ids) for choice in reply.choices}) == 4
    assert reply.usage.prompt_tokens == 5


@pytest.mark.parametrize(
    "fields",
    [
        dict(presence_penalty=-2), dict(frequency_penalty=-2), dict(repetition_penalty=0.2), dict(top_k=2),
        dict(top_p=0.1), dict(temperature=0.3), dict(logit_bias={65: 6, 66: -100}),
    ],
    ids=lambda fields: next(iter(fields)),
)  # fmt: skip
def test_each_sampling_field_reaches_the_sampler(server, tiny_llm, fields):
    common = dict(max_tokens=16, seed=1, ignore_eos=True)
    plain, changed = tiny_llm.generate([PROMPT] * 2, [SamplingParams(**common), SamplingParams(**common, **fields)])
    reply = server.client.completions.create(model="base", prompt=PROMPT, extra_body=IDS | common | fields)
    assert reply.choices[0].token_ids == changed.token_ids != plain.token_ids


def test_finish_reasons(server):
    def finish(**fields):
        (choice,) = server.client.completions.create(model="base", prompt="a", **GREEDY | fields).choices
        return choice.text, choice.finish_reason

    letter = {str(byte_tokenizer().encode("x")[0]): 100}
    assert finish(logit_bias=letter, max_tokens=3) == ("xxx", "length")
    assert finish(logit_bias=letter, stop=["xxy", "xxxx"]) == ("", "stop")
    assert finish(logit_bias={str(EOS): 100}) == ("", "stop")


def test_chat_uses_the_template_and_takes_text_parts(server, tiny_llm):
    parts = [{"type": "text", "text": "Hello"}, {"type": "text", "text": "there"}]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    reply = server.client.chat.completions.create(
        model="lora", messages=messages, max_completion_tokens=10, temperature=0, logprobs=True, top_logprobs=2,
        extra_body=IDS,
    )  # fmt: skip
    (choice,), (expected,) = reply.choices, tiny_llm.chat(MESSAGES, SamplingParams(**GREEDY), "lora")
    assert choice.prompt_token_ids == byte_tokenizer().encode("<system>Be brief.\n<user>Hello\nthere\n<assistant>")
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    entries = choice.logprobs.content
    assert [entry.logprob for entry in entries] == pytest.approx(expected.logprobs, abs=1e-4)
    assert bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace") == expected.text
    assert all(len(entry.top_logprobs) == 2 and entry.top_logprobs[0].token == entry.token for entry in entries)
    follow_up = [*MESSAGES, choice.message, choice.message.model_dump(), {"role": "user", "content": "More"}]
    assert server.client.chat.completions.create(model="lora", messages=follow_up, max_tokens=1).usage.total_tokens > 60


def test_a_completion_stream_adds_up_to_the_whole_reply(server):
    request = dict(model="dora", prompt=[PROMPT, "b"], n=2, seed=5, max_tokens=40, echo=True, logprobs=1)
    whole = server.client.completions.create(**request)
    *chunks, last = server.client.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    assert len(chunks) > 8 and len({chunk.id for chunk in chunks}) == 1 and not any(chunk.usage for chunk in chunks)
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        for column in ("tokens", "text_offset"):
            streamed = [value for part in parts for value in getattr(part.logprobs, column)]
            assert streamed == getattr(choice.logprobs, column)


def test_the_clients_own_accumulator_rebuilds_a_chat_from_its_stream(server):
    request = dict(model="partial", messages=MESSAGES, n=2, seed=2, max_tokens=40, logprobs=True)
    whole = server.client.chat.completions.create(**request)
    with server.client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        stream.until_done()
        rebuilt = stream.current_completion_snapshot
    assert rebuilt.usage == whole.usage
    for ours, theirs in zip(whole.choices, rebuilt.choices, strict=True):
        assert (theirs.message.role, theirs.message.content) == ("assistant", ours.message.content)
        assert theirs.finish_reason == ours.finish_reason
        assert [entry.bytes for entry in theirs.logprobs.content] == [entry.bytes for entry in ours.logprobs.content]


def test_metrics_count_what_was_served_and_no_label_holds_what_a_client_chose(server):
    names = ["prompt_tokens_total", "generated_tokens_total", "time_to_first_token_seconds_count"]
    names += ["time_between_tokens_seconds_count", "adapter_hits_total"]
    server.client.completions.create(model="lora", prompt="warm", max_tokens=1)
    before = list(map(server.metric, names))
    server.client.completions.create(model="lora", prompt="abc", max_tokens=5, extra_body={"ignore_eos": True})
    assert [server.metric(name) - value for name, value in zip(names, before, strict=True)] == [3, 5, 1, 4, 1]
    assert server.metric("adapter_loads_total") > 0 and server.metric("ranks_healthy") == 1
    for path in ("/v1/models/lora", "/v1/models/chosen", "/chosen"):
        server.http.get(path)
    labels = [value for sample in server.samples() for value in sample.labels.values()]
    assert "/v1/completions" in labels and not any("chosen" in label or label.endswith("lora") for label in labels)
