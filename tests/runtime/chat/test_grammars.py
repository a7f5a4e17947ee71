"""Whatever a reply's grammar allows parses into what was asked for. Random tokens stand for the model."""

import enum
import json
import random

import jsonschema
import numpy
import pydantic
import pytest

from tests.support.templates import CLOCK, WEATHER, Chat, parsed, template
from tp_runtime import RequestError, SamplingParams, StructuredOutputsParams
from tp_runtime.grammar import compile_grammar

FORMATS = [
    "qwen3", "qwen3_6", "llama3_1", "mistral_medium_3_5", "mistral_list", "granite", "olmo3_instruct", "gemma4",
    "gptoss",
]  # fmt: skip


class Cabin(enum.Enum):
    ECONOMY = "economy"
    FIRST = "1"


class Leg(pydantic.BaseModel, extra="forbid"):
    hours: int = pydantic.Field(ge=0, le=9)
    then: "Leg | None" = None


class Booking(pydantic.BaseModel):
    note: str | None = None
    postcode: str = pydantic.Field(pattern="^[0-9]{2}$")
    cabin: Cabin
    window: bool = False
    leg: Leg


BOOK = {"name": "get_weather_2", "description": "Books.", "parameters": Booking.model_json_schema()}
TOOLS = [WEATHER["function"], CLOCK["function"], BOOK]
ANSWER = {
    "type": "object",
    "properties": {"name": {"enum": ["a", "b"]}},
    "required": ["name"],
    "additionalProperties": False,
}
ASKED = SamplingParams(structured_outputs=StructuredOutputsParams(json=ANSWER))


def matcher_of(chat):
    return compile_grammar(chat.params.structured_outputs, chat.tokenizer, chat.end_ids, 1).matchers[0].deep_copy()


def random_reply(chat, generator):
    """Free text soon ends, because most of the time it goes on with a delimiter if one is allowed."""
    matcher, ids, encode = matcher_of(chat), [], lambda text: chat.tokenizer.encode(text, special=False)
    closers = ["</think>", "[/THINK]", "<channel|>", "<|end|>", "\n</parameter>", '<|"|>', '"', "]", "}", ",", "</s>"]
    closers = list(map(encode, closers))
    while len(ids) < 2000 and ids[-1:] != closers[-1]:
        allowed = numpy.flatnonzero(numpy.frombuffer(matcher.compute_logit_bias(), numpy.uint8)).tolist()
        new = generator.choice(closers)
        if closers[-1][0] in allowed and generator.random() < 0.5:
            new = closers[-1]
        elif generator.random() < 0.3 or new[0] not in allowed or matcher.validate_tokens(new) < len(new):
            new = [generator.choice([token for token in allowed if token < 256 or len(allowed) < 50] or allowed)]
        assert new == closers[-1] or matcher.consume_tokens(new), matcher.get_error()
        ids += new
    return chat.reply(ids, streaming=False)


def allows(chat, text):
    matcher, ids = matcher_of(chat), chat.tokenizer.encode(text, special=False)
    return matcher.validate_tokens(ids) == len(ids) and matcher.consume_tokens(ids) and matcher.is_accepting()


@pytest.mark.parametrize("name", FORMATS)
def test_required_calls_are_valid(either_tokenizer, name):
    chat, generator = Chat(either_tokenizer, template(name), tools=TOOLS, tool_choice="required"), random.Random(0)
    schemas, seen = {tool["name"]: tool["parameters"] for tool in TOOLS}, set()
    for _ in range(20):
        reply = random_reply(chat, generator)
        assert (reply.finish_reason, reply.content) == ("stop", "") and reply.tool_calls, reply.text
        for function in parsed(reply)[2]:
            jsonschema.validate(function["arguments"], schemas[function["name"]])
            seen.add(function["name"])
    assert len(seen) > 1


@pytest.mark.parametrize("name", FORMATS)
def test_a_named_tool_is_called_once(tokenizer, name):
    chat, generator = Chat(tokenizer, template(name), tools=TOOLS, tool_choice=BOOK["name"]), random.Random(0)
    for _ in range(8):
        (function,) = parsed(random_reply(chat, generator))[2]
        assert function["name"] == BOOK["name"] and Booking.model_validate(function["arguments"])


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_6", "mistral_medium_3_5", "gemma4", "gptoss"])
def test_a_schema_starts_after_the_reasoning(either_tokenizer, name):
    chat, generator = Chat(either_tokenizer, template(name), params=ASKED), random.Random(0)
    replies = [random_reply(chat, generator) for _ in range(20)]
    for reply in replies:
        jsonschema.validate(json.loads(reply.content), ANSWER)
    assert any(reply.reasoning for reply in replies) == (name != "qwen2_5")


WRITTEN = {
    "qwen3": '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Rome", "days": DAYS}}\n</tool_call>',
    "qwen3_coder": "<tool_call>\n<function=get_weather>\n<parameter=city>\nRome\n</parameter>\n"
    "<parameter=days>\nDAYS\n</parameter>\n</function>\n</tool_call>",
    "llama3_1": '{"name": "get_weather", "parameters": {"city": "Rome", "days": DAYS}}',
    "mistral_medium_3_5": '[TOOL_CALLS]get_weather[ARGS]{"city": "Rome", "days": DAYS}',
    "olmo3_instruct": '<function_calls>get_weather(city="Rome", days=DAYS)</function_calls>',
    "gemma4": '<|tool_call>call:get_weather{city:<|"|>Rome<|"|>,days:DAYS}<tool_call|>',
    "gptoss": "<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>"
    '{"city": "Rome", "days": DAYS}',
}


@pytest.mark.parametrize("name", WRITTEN)
def test_a_strict_tool_may_be_called_or_not_but_never_wrongly(either_tokenizer, name):
    good, bad = WRITTEN[name].replace("DAYS", "2"), WRITTEN[name].replace("DAYS", "true")
    header = "<|channel|>final<|message|>" if name == "gptoss" else ""
    strict = [WEATHER["function"] | {"strict": True}, CLOCK]
    chat = Chat(either_tokenizer, template(name), tools=strict)
    assert allows(chat, good) and allows(chat, header + "It is <b>fine</b>.\n")
    assert not allows(chat, bad) and not allows(chat, f"{header}Well. {bad}")
    assert allows(chat, f"Well. {good}") == (name not in ("llama3_1", "gptoss"))
    assert allows(Chat(either_tokenizer, template(name), tools=[WEATHER, CLOCK["function"] | {"strict": True}]), bad)
    chat = Chat(either_tokenizer, template(name), tools=strict, params=ASKED)
    assert allows(chat, good) and allows(chat, header + '{"name": "a"}') and not allows(chat, header + "Fine.")


def test_a_tool_that_is_not_strict_writes_its_strings_as_usual(tokenizer):
    chat = Chat(tokenizer, template("qwen3_coder"), tools=[BOOK, CLOCK["function"] | {"strict": True}])
    text = (
        f"<tool_call>\n<function={BOOK['name']}>\n<parameter=cabin>\neconomy\n</parameter>\n</function>\n</tool_call>"
    )
    assert allows(chat, text) and parsed(chat.reply(text))[2][0]["arguments"] == {"cabin": "economy"}


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "gemma4"])
def test_as_many_tools_as_openai_takes(tokenizer, name):
    wide = {"properties": {f"p{index}": {"type": ["string", "integer"][index % 2]} for index in range(100)}}
    tools = [BOOK | {"name": f"book_{index}"} for index in range(127)] + [{"name": "wide", "parameters": wide}]
    chat = Chat(tokenizer, template(name), tools=tools, tool_choice="required")
    assert random_reply(chat, random.Random(0)).tool_calls


def test_a_forced_call_may_have_the_white_space_that_an_adapter_learnt(either_tokenizer):
    chat = Chat(either_tokenizer, template("qwen3"), tools=[CLOCK], tool_choice="required")
    assert allows(chat, '<tool_call>{"name":"get_time","arguments":{}}</tool_call>' * 2)


def test_tools_that_are_neither_forced_nor_strict_need_no_grammar(tokenizer):
    assert Chat(tokenizer, template("qwen3"), tools=TOOLS).params.structured_outputs is None


@pytest.mark.parametrize(
    "name, parameters, keyword",
    [
        ("qwen3", {"properties": {"a": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
        ("gemma4", {"properties": {"a": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
        ("qwen3_6", {"properties": {}, "anyOf": [{"required": ["a"]}]}, "anyOf"),
    ],
)
def test_a_rule_that_cannot_be_enforced_is_named(tokenizer, name, parameters, keyword):
    with pytest.raises(RequestError, match=keyword):
        matcher_of(Chat(tokenizer, template(name), tools=[{"name": "f", "parameters": parameters}], tool_choice="f"))
