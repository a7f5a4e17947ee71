"""What a real template renders of a message parses back into that message."""

import copy
import json

import pytest

from tests.support.templates import CLOCK, QUESTION, WEATHER, Chat, names, parsed, template, write_tokenizer
from tp_runtime import RequestError
from tp_runtime.chat.detection import detect_format
from tp_runtime.chat.formats import CALL_FORMATS
from tp_runtime.options import ToolCallParser
from tp_runtime.tokenizer.sandbox import trusting

CLAIMED = {
    "hermes": names("qwen2_5", "qwen2_5_[bt]*", "qwen2_5_v2*", "qwen3", "qwen3_[itv]*"),
    "qwen3_xml": names("qwen3_[568c]*", "nemotron_3*"),
    "llama3_json": names("llama3_[12]", "llama3_[12]_training"),
    "mistral": [*names("mistral_large*", "mistral_medium*"), "mistral_list"],
    "granite": ["granite"],
    "olmo3": names("olmo3_instruct*"),
    "gemma4": names("gemma4*"),
    "openai": names("gptoss*"),
}
ARGUMENTS = {"city": '75001\n  "Île" </tool_call> });', "days": 2, "hourly": True, "hours": [6, 18]}
CALLS = [{"name": "get_weather", "arguments": ARGUMENTS}, {"name": "get_time", "arguments": {}}]
THINKING = {"enable_thinking": True}


def message(*functions, **fields):
    calls = [{"id": f"call0000{index}", "function": function} for index, function in enumerate(functions)]
    return {"role": "assistant", "content": None, "tool_calls": calls, **fields}


def round_trip(tokenizer, source, turn, **settings):
    chat = Chat(tokenizer, source, QUESTION, [WEATHER, CLOCK], variables=THINKING, **settings)
    whole = Chat(
        tokenizer, source, [*QUESTION, turn], [WEATHER, CLOCK], variables=THINKING, add_generation_prompt=False
    )
    question = QUESTION[0]["content"]
    begun, written = chat.prompt.rpartition(question)[2], whole.prompt.rpartition(question)[2]
    if not written.startswith(begun):  # the template opens the reasoning, but renders none
        chat, begun = Chat(tokenizer, source, QUESTION, [WEATHER, CLOCK], **settings), begun.rpartition("<think>")[0]
    assert written.startswith(begun)
    return parsed(chat.reply(written.removeprefix(begun))), written


@pytest.mark.parametrize("parser, name", [(parser, name) for parser, each in CLAIMED.items() for name in each])
def test_messages_survive_a_round_trip(tokenizer, parser, name):
    source = template(name)
    with trusting(source):
        calls = detect_format(tokenizer, source).calls
        assert calls.name == parser
        functions = CALLS[: 1 if calls.separator is None else 2]
        for turn in (message(*functions, reasoning="Hmm, so."), message(content="It is fine.", reasoning="Hmm, so.")):
            (reasoning, content, called), written = round_trip(tokenizer, source, turn)
            assert (content, called) == (turn["content"] or "", [call["function"] for call in turn["tool_calls"]])
            assert reasoning == ("Hmm, so." if "Hmm, so." in written else None)


def test_every_format_is_tested_and_can_be_named():
    assert all(CLAIMED.values()) and set(CLAIMED) == {one.name for one in CALL_FORMATS} == set(ToolCallParser.__args__)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "llama3_1", "mistral_medium_3_5", "gemma4_v10", "gptoss"])
def test_the_prompt_of_a_whole_round_is_transformers(tokenizer, name):
    called = {"id": "call00000", "type": "function", "function": CALLS[0]}
    result = {"role": "tool", "tool_call_id": "call00000", "content": "Sunny"}
    theirs = [*QUESTION, {"role": "assistant", "content": "", "reasoning_content": "Hmm.", "tool_calls": [called]}]
    as_openai = copy.deepcopy(called)
    as_openai["function"]["arguments"] = json.dumps(ARGUMENTS)
    ours = [*QUESTION, {"role": "assistant", "content": None, "reasoning": "Hmm.", "tool_calls": [as_openai]}, result]
    expected = tokenizer.require("chat").apply_chat_template(
        [*theirs, result], [WEATHER], chat_template=template(name), add_generation_prompt=True, tokenize=False
    )
    assert Chat(tokenizer, template(name), ours, [WEATHER]).prompt == expected and "Sunny" in expected


@pytest.mark.parametrize("name", [each[-1] for each in CLAIMED.values()])
def test_a_reply_with_every_part_is_accepted_back(tokenizer, name):
    turn = message(CALLS[0], content="One moment.", reasoning="Hmm.")
    history = [*QUESTION, turn, {"role": "tool", "tool_call_id": "call00000", "content": "Sunny"}]
    prompt = Chat(tokenizer, template(name), history, [WEATHER, {"name": "bare"}]).prompt
    assert "75001" in prompt and "Sunny" in prompt


def test_an_edited_template_is_still_recognised(tokenizer):
    edited = template("qwen2_5").replace("Qwen", "Polly").replace("<tool_call>\\n{", "<tool_call> {").replace("im_", "")
    chat = Chat(tokenizer, edited, tools=[CLOCK])
    assert parsed(chat.reply('<tool_call> {"name": "get_time"}</tool_call></s>')) == (None, "", [CALLS[1]])


@pytest.mark.parametrize("name", ["smollm2", "gemma3", "llama3", "phi4_mini", "mistral", "deepseek_r1_distill"])
def test_a_template_that_would_drop_the_tools_is_refused(tokenizer, name):
    with pytest.raises(RequestError, match="would drop the tools"):
        Chat(tokenizer, template(name), [{"role": "user", "content": "Call get_weather."}], [WEATHER])
    assert Chat(tokenizer, template(name), tools=[WEATHER], tool_choice="none").reply("Hi</s>").text == "Hi"


def test_a_template_that_would_drop_earlier_calls_or_results_is_refused(tokenizer):
    with pytest.raises(RequestError, match="would drop the tool_calls"):
        Chat(tokenizer, template("smollm2"), [*QUESTION, message(CALLS[1])])
    with pytest.raises(RequestError, match="would drop the messages of the role tool"):
        Chat(tokenizer, template("phi3"), [*QUESTION, {"role": "tool", "content": "Sunny"}])


def test_a_message_with_calls_cannot_be_continued(tokenizer):
    history = [*QUESTION, message(CALLS[1], content="One moment.")]
    with pytest.raises(RequestError, match="continue_final_message would drop the tool_calls"):
        Chat(tokenizer, template("qwen3"), history, [CLOCK], continue_final_message=True)


def test_an_unknown_format_is_refused_unless_it_is_named(tokenizer):
    listing = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}"
    for source in (template("glm4moe"), listing):
        with pytest.raises(RequestError, match="tool_call_parser"):
            Chat(tokenizer, source, tools=[CLOCK])
    chat = Chat(tokenizer, listing, [*QUESTION, message(CALLS[1])], [CLOCK], parser="hermes")
    written = '<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call>'
    assert chat.prompt.endswith(written) and parsed(chat.reply(written)) == (None, "", [CALLS[1]])


def test_a_tokenizers_own_response_template(tmp_path):
    pairs = {"tag_pattern": "<arg_key>(?P<key>.*?)</arg_key>\n<arg_value>(?P<value>.*?)</arg_value>"}
    calls = {
        "open_pattern": r"<tool_call>(?P<name>\w+)", "close": "</tool_call>", "repeats": True, "content": "xml-inline",
        "content_args": pairs,
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    }  # fmt: skip
    fields = {"thinking": {"open": "<think>", "close": "</think>"}, "tool_calls": calls, "content": {}}
    tokenizer = write_tokenizer(tmp_path, response_template={"start_anchor": "<|assistant|>", "fields": fields})
    functions = [{"name": "get_weather", "arguments": {"city": "75001", "days": 2}}, CALLS[1]]
    turn = message(*functions, content="One moment.", reasoning="Hmm.")
    assert round_trip(tokenizer, template("glm4moe"), turn)[0] == ("Hmm.", "One moment.", functions)
    assert round_trip(tokenizer, template("qwen3"), turn)[0] == ("Hmm.", "One moment.", functions)  # not its template
    with pytest.raises(RequestError, match="no format that we have a grammar for"):
        Chat(tokenizer, template("glm4moe"), tools=[CLOCK], tool_choice="required")
    with trusting(template("glm4moe")):
        assert detect_format(tokenizer, template("glm4moe"), own_patterns="unused").response_template is None


def test_a_python_function_is_a_tool(tokenizer):
    def get_weather(city: str):
        """The forecast.

        Args:
            city: Its name.
        """

    expected = tokenizer.require("chat").apply_chat_template(
        QUESTION, [get_weather], chat_template=template("qwen3"), add_generation_prompt=True, tokenize=False
    )
    assert Chat(tokenizer, template("qwen3"), tools=[get_weather]).prompt == expected
