"""Which fields a body may have."""

import json
import typing

import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from tp_runtime.openai.protocol.bodies import ChatBody, CompletionBody
from tp_runtime.openai.protocol.errors import ApiError
from tp_runtime.openai.protocol.parsing import MAX_DEPTH, parse_object

USER = {"role": "user", "content": "Hi"}
MINIMAL = {CompletionBody: {"prompt": "Hi"}, ChatBody: {"messages": [USER]}}


def parse(kind, **fields):
    body = kind.parse(parse_object(json.dumps(MINIMAL[kind] | fields).encode()))
    body.sampling_params()
    if kind is ChatBody:
        body.chat_options()
    return body


@pytest.mark.parametrize(
    "kind, fields, param",
    [
        (ChatBody, dict(tools=[{"type": "function"}]), "tools[0]"),
        (ChatBody, dict(tools=[{"type": "web_search"}]), "tools[0]"),
        (ChatBody, dict(tools=[{"name": "f", "parameters": {"type": "string"}}]), "tools[0]"),
        (ChatBody, dict(tools=[{"name": "f"}] * 2), "tools"),
        (ChatBody, dict(tools=[{"name": "f"}], tool_choice={"function": {"name": "g"}}), "tool_choice"),
        (ChatBody, dict(continue_final_message=True, add_generation_prompt=True), "continue_final_message"),
        (ChatBody, dict(structured_outputs={"regex": "a", "choice": ["a"]}), "structured_outputs"),
        (ChatBody, dict(structured_outputs={"structural_tag": "a"}), "structured_outputs.structural_tag"),
        (ChatBody, dict(structured_outputs={"regex": "a"}, response_format={"type": "json_object"}), "response_format"),
        (ChatBody, dict(tool_choice="required"), "tool_choice"),
        (ChatBody, dict(response_format={"type": "json_schema"}), "response_format"),
        (ChatBody, dict(modalities=["audio"]), "modalities"),
        (ChatBody, dict(chat_template="{{ 1 }}"), "chat_template"),
        (ChatBody, dict(echo=True), "echo"),
        (ChatBody, dict(messages=[USER | {"content": [{"type": "image_url"}]}]), "messages[0].content[0]"),
        (ChatBody, dict(messages=[USER, {"role": "assistant", "tool_calls": [{}]}]), "messages"),
        (ChatBody, dict(messages=[USER | {"role": "function"}]), "messages[0].role"),
        (ChatBody, dict(messages=[{"role": "user"}]), "messages[0].content"),
        (ChatBody, dict(messages=[]), "messages"),
        (ChatBody, dict(messages=None), "messages"),
        (ChatBody, dict(top_logprobs=2), "top_logprobs"),
        (ChatBody, dict(max_completion_tokens=0), "max_completion_tokens"),
        (CompletionBody, dict(suffix="end"), "suffix"),
        (CompletionBody, dict(best_of=3), "best_of"),
        (CompletionBody, dict(guided_json={}), "guided_json"),
        (CompletionBody, dict(min_p=1.1), "min_p"),
        (CompletionBody, dict(temprature=0), "temprature"),
        (CompletionBody, dict(n=129), "n"),
        (CompletionBody, dict(n=128, prompt=["a"] * 9), "prompt"),
        (CompletionBody, dict(prompt=["a", 1]), "prompt"),
        (CompletionBody, dict(prompt=[1.5]), "prompt"),
        (CompletionBody, dict(logprobs=21), "logprobs"),
        (CompletionBody, dict(logit_bias={"word": 1}), "logit_bias"),
        (CompletionBody, dict(logit_bias={"1": 101}), "logit_bias"),
        (CompletionBody, dict(temperature="nan"), "temperature"),
        (CompletionBody, dict(max_tokens=10**30), "max_tokens"),
        (CompletionBody, dict(stop=["x"] * 65), "stop"),
    ],
)
def test_a_refusal_names_the_field(kind, fields, param):
    with pytest.raises(ApiError) as caught:
        parse(kind, **fields)
    assert (caught.value.status, caught.value.param) == (400, param)
    assert param in caught.value.message


@pytest.mark.parametrize("kind, theirs", [(CompletionBody, completion_create_params), (ChatBody, chat_create_params)])
def test_every_field_of_the_official_client_may_be_null(kind, theirs):
    names = typing.get_type_hints(theirs.CompletionCreateParamsBase).keys() - {"prompt", "messages", "max_tokens"}
    assert len(names) > 10 and parse(kind, **dict.fromkeys(names)) == parse(kind)


def test_defaults_that_clients_spell_out_change_nothing():
    spelt = dict(
        tools=[], tool_choice="none", response_format={"type": "text"}, user="u", store=False, metadata={"a": "b"},
        best_of=2, min_p=0.0, skip_special_tokens=True, stop=[""], logit_bias={}, max_tokens=5.0,
    )  # fmt: skip
    for kind in MINIMAL:
        assert parse(kind, n=2, **spelt).sampling_params() == parse(kind, n=2, max_tokens=5).sampling_params()


def test_limits_on_the_answer():
    assert (parse(CompletionBody).token_limit, parse(CompletionBody, max_tokens=None).token_limit) == (16, None)
    assert (parse(ChatBody).token_limit, parse(ChatBody, max_tokens=3, max_completion_tokens=4).token_limit) == (
        None,
        4,
    )
    assert parse(ChatBody, top_p=0).sampling_params().temperature == 0


def test_the_limit_on_nesting_is_exact_and_ignores_brackets_in_strings():
    def nested(depth):
        return b'{"text": "%b", "a": %b%b}' % (b"[" * 99, b"[" * (depth - 1), b"]" * (depth - 1))

    assert parse_object(b"\xef\xbb\xbf" + nested(MAX_DEPTH))["text"] == "[" * 99
    with pytest.raises(ApiError, match="nested"):
        parse_object(nested(MAX_DEPTH + 1))
