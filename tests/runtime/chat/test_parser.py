"""Replies that no template would render: cut anywhere, unfinished or garbled."""

import itertools
import random

import pytest

from tests.support.templates import CLOCK, QUESTION, WEATHER, Chat, parsed, template
from tp_runtime import SamplingParams

TIME = {"name": "get_time", "arguments": {}}
HERMES = '<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call>'
XML = "<tool_call>\n<function=get_weather>\n<parameter=city>\n7\n</parameter>\n</function>\n</tool_call>"
HARMONY = "<|channel|>commentary to=functions.get_time <|constrain|>json<|message|>{}"
PIECES = {
    "qwen3": ["<think>", "</think>", HERMES, "<tool_call>", "</tool_call>"],
    "qwen3_6": ["</think>", XML, "<tool_call>", "<function=get_time>", "</function>"],
    "llama3_1": ['{"name": "get_time", "parameters": {}}', "<|python_tag|>", '{"name": "', ";"],
    "mistral_medium_3_5": ["[THINK]", "[/THINK]", "[TOOL_CALLS]get_time[ARGS]{}", "[TOOL_CALLS]", "[ARGS]"],
    "mistral_list": ['[TOOL_CALLS] [{"name": "get_time", "arguments": {}}]', "[TOOL_CALLS]"],
    "olmo3_instruct": ['<function_calls>get_time()\nget_weather(city="7")</function_calls>', "<function_calls>"],
    "gemma4": ["<|channel>thought\n", "<channel|>", "<|tool_call>call:get_time{}<tool_call|>", "<|tool_call>call:"],
    "gptoss": [
        "<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant", "<|channel|>final<|message|>", HARMONY,
        "<|channel|>commentary<|message|>", " to=functions.get_time",
    ],
}  # fmt: skip


def fed(chat, chunks):
    parser = chat.make_parser()
    parts = [parser.feed(chunk, last=count == len(chunks)) for count, chunk in enumerate(chunks, 1)]
    calls = [call["function"] for part in parts for call in part.tool_calls]
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls


@pytest.mark.parametrize("name", PIECES)
def test_any_split_of_a_reply_parses_as_the_whole_does(tokenizer, name):
    chat, generator, seen = Chat(tokenizer, template(name), tools=[WEATHER, CLOCK]), random.Random(0), set()
    for _ in range(150):
        pieces = generator.choices([*PIECES[name] * 2, "so", "é", " ", "\n", "\n\n", "<", "{", '"'], k=6)
        text = "".join(piece[: generator.choice([None] * 7 + [4])] for piece in pieces[: generator.randint(1, 6)])
        whole = fed(chat, [text])
        cuts = sorted(generator.choices(range(len(text) + 1), k=generator.randint(1, 8)))
        assert fed(chat, [text[start:end] for start, end in itertools.pairwise([0, *cuts, None])]) == whole, text
        assert fed(chat, [*text, ""]) == whole, text
        seen |= {kind for kind, value in zip(("reasoning", "content", "calls"), whole, strict=True) if value}
    assert seen >= {"content", "calls"}


@pytest.mark.parametrize(
    "name, text",
    [
        ("qwen3", 'Use \n<tool_call>\n{"name": "get_time", "arguments": {oops}}\n</tool_call> for it. '),
        ("qwen3", '<tool_call>{"name": "get_time", "arguments": {"a": NaN}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "get_time", "arguments": {"a": "\\ud800"}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "get_time", "arguments": [1]}</tool_call>'),
        ("qwen3", "<tool_call>" + "[" * 2000),
        ("qwen3", "<tool_call></tool_call>" * 100),
        ("qwen3", HERMES[:30]),
        ("qwen3", "  The tag <think> opens it.\n"),
        ("qwen3_coder", XML[:-25]),
        ("qwen3_coder", "<tool_call><function=get_time>now</function></tool_call>"),
        ("llama3_1", '{"name": "Ada", "age": 36}'),
        ("llama3_1", '{"name": "get_time", "parameters": {"a": '),
        ("mistral_medium_3_5", "[TOOL_CALLS]get_time[ARGS]{"),
        ("gemma4", "<|tool_call>call:get_time{a:b}<tool_call|>"),
    ],
    ids=lambda value: value[:40],
)
def test_what_does_not_parse_is_content(tokenizer, name, text):
    assert parsed(Chat(tokenizer, template(name), tools=[WEATHER, CLOCK]).reply(text)) == (None, text, [])


@pytest.mark.parametrize(
    "name, text, expected",
    [
        ("qwen3", f"Wait.\n{HERMES}\n{HERMES[:20]}", (None, f"Wait.\n\n{HERMES[:20]}", [TIME])),
        ("qwen3", f"<think>\nOr {HERMES}?\n</think>\n\n  No.", (f"Or {HERMES}?", "  No.", [])),
        ("qwen3", "<think>\nCut sho", ("Cut sho", "", [])),
        ("qwen3", "A<|im_start|>B<|im_end|>", (None, "AB", [])),
        ("qwen2_5", "<think>Learnt.</think>\nYes", ("Learnt.", "Yes", [])),
        ("qwen3_6", f"Hmm.\n</think>\n\n{XML}", ("Hmm.", "", [{"name": "get_weather", "arguments": {"city": "7"}}])),
        ("qwen3_5_nothink", "<think>Yes", (None, "<think>Yes", [])),
        ("llama3_1", '<|python_tag|>{"name": "get_time", "parameters": {}}; ' * 1, (None, "", [TIME])),
        ("llama3_1", '{"type": "function", "name": "get_time", "parameters": {}};' * 2, (None, "", [TIME] * 2)),
        ("gptoss", f"<|channel|>analysis<|message|>So<|end|><|start|>assistant{HARMONY}<|call|>", ("So", "", [TIME])),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
@pytest.mark.parametrize("streaming", [False, True])
def test_what_models_write(tokenizer, name, text, expected, streaming):
    assert parsed(Chat(tokenizer, template(name), tools=[WEATHER, CLOCK]).reply(text, streaming)) == expected


def test_the_text_stays_whole_and_calls_need_tools(tokenizer):
    text = f"<think>\nHmm.\n</think>\n\n{HERMES}"
    reply = Chat(tokenizer, template("qwen3")).reply(text + "<|im_end|>")
    assert (reply.text, parsed(reply)) == (text, ("Hmm.", HERMES, []))


def test_only_the_first_call_is_kept_without_parallel_calls(tokenizer):
    assert parsed(Chat(tokenizer, template("qwen3"), tools=[CLOCK], parallel=False).reply(HERMES * 2))[2] == [TIME]


def test_the_prompt_says_whether_reasoning_has_begun(tokenizer):
    def reply(name, *messages, **options):
        return parsed(Chat(tokenizer, template(name), messages, **options).reply("so</think>Yes"))[:2]

    assert reply("deepseek_r1_distill", *QUESTION) == ("so", "Yes")
    assert reply("qwen3", {"role": "user", "content": "What is <think>"}) == (None, "so</think>Yes")
    begun = {"role": "assistant", "content": "<think>Well, "}
    assert reply("qwen2_5", *QUESTION, begun, continue_final_message=True) == ("so", "Yes")


def test_a_stop_string_cuts_the_content_too(tokenizer):
    reply = Chat(tokenizer, template("gemma4"), params=SamplingParams(stop="; ")).reply(
        "<|channel>thought\nA<channel|>B; C"
    )
    assert (parsed(reply), reply.stop_reason) == (("A", "B", []), "; ")
