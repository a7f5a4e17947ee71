"""How each family writes its reasoning and its tool calls. A new format is one entry in a table.

A `field` is part of a `response_template`, which transformers' parser reads. The other strings are for grammars.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

MARKER = re.compile(r"(</?[\w|\"]+>|\[/?[A-Z_]+\])")  # what may be one token


@dataclass(frozen=True)
class ReasoningFormat:
    open: str
    close: str
    answer: str = ""  # what an answer begins with, after reasoning or without any
    close_pattern: str = ""  # if a model may write less than `close`
    headers: str = ""  # a pattern for what is neither reasoning nor content


@dataclass(frozen=True, kw_only=True)
class KeyedArguments:
    """Arguments that are written one by one, and not as a JSON object."""

    before: str  # with KEY for the argument's name
    after: str = ""
    separator: str = ""
    key_pattern: str = r"[A-Za-z_][A-Za-z0-9_]*"
    quote: str | None = None  # around a string that has no escapes; None if strings are JSON's


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    name: str  # for the option `tool_call_parser`
    field: Json
    before: str  # a call's arguments, with NAME for the tool's
    after: str = ""
    first: str = ""  # before all the calls
    separator: str | None = ""  # None if a reply has only one
    last: str = ""
    keyed: KeyedArguments | None = None
    trigger: str = ""  # a pattern that every call has, if they begin with no marker of their own
    stop: str = ""  # a token that ends a reply with calls
    prepare: Callable[[str], str] = str  # the text between the delimiters, for the field's parser
    tool_defaults: Json | None = None  # its templates fail on a tool that lacks these
    one_text: bool = False  # they fail on calls that have both reasoning and content

    @property
    def marker(self) -> str:
        """What its calls begin with."""
        written = self.first + self.before
        return match[0] if not self.trigger and (match := MARKER.match(written)) else written

    def write(self, calls: list[Json]) -> str:
        """For a template that renders only content. Keyed formats have no such templates."""
        functions = (call["function"] for call in calls)
        written = (
            self.before.replace("NAME", function["name"]) + json.dumps(function["arguments"], ensure_ascii=False)
            for function in functions
        )
        return self.first + (self.separator or "").join(call + self.after for call in written) + self.last


SPACE = r"\s{0,64}"  # bounded, because a partial match is tried again at each token
_HARMONY_TURN = r"(?:<\|start\|>assistant)?"
_HARMONY_TYPE = rf"{SPACE}(?:<\|constrain\|>)?\w*<\|message\|>"
THINK = ReasoningFormat("<think>", "</think>")
REASONING_FORMATS = (
    ReasoningFormat(
        "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>", r"<\|end\|>",
        rf"{_HARMONY_TURN}<\|channel\|>(?:final|commentary){_HARMONY_TYPE}|<\|end\|>",
    ),
    ReasoningFormat("<|channel>thought\n", "<channel|>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
    THINK,
)  # fmt: skip

_NAME = r"(?P<name>[\w.-]{1,128})"
_NAMED = {"transform": {"function": {"name": "{name}", "arguments": "{content}"}}}
_LISTED = {"transform": {"function": {"name": "{name}", "arguments": "{arguments}"}}, "transform_each": True}
_JSON_CALL = '{"name": "NAME", "arguments": '
_XML_ARGUMENT = r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>.*?)\n?</parameter>"


def _only_xml_arguments(body: str) -> str:
    """Transformers would skip whatever else there is."""
    *arguments, rest = body.split("</parameter>")
    if rest.strip() or not all(re.match(r"\s*<parameter=[^<>\n]+>", argument) for argument in arguments):
        raise ValueError("not a list of parameters")
    return body


def _lines_as_list(body: str) -> str:
    return "[" + re.sub(r"\)[ \t]*\n", "),", body.strip()) + "]"


CALL_FORMATS = (
    CallFormat(
        name="hermes",
        field={"open": "<tool_call>", "close": "</tool_call>", "content": "json"},
        before="<tool_call>\n" + _JSON_CALL, after="}\n</tool_call>", separator="\n",
    ),
    CallFormat(
        name="qwen3_xml",
        field={
            "open_pattern": rf"<tool_call>{SPACE}<function={_NAME}>",
            "close_pattern": rf"</function>(?:{SPACE}</tool_call>)?",
            "content": "xml-inline", "content_args": {"tag_pattern": _XML_ARGUMENT}, **_NAMED,
        },
        before="<tool_call>\n<function=NAME>\n", after="</function>\n</tool_call>", separator="\n",
        keyed=KeyedArguments(before="<parameter=KEY>\n", after="\n</parameter>\n", key_pattern=r"[^<>\n]+", quote=""),
        prepare=_only_xml_arguments, tool_defaults={"parameters": {"type": "object", "properties": {}}},
    ),
    CallFormat(
        name="llama3_json",
        field={
            "open_pattern": rf'(?:<\|python_tag\|>)?\{{{SPACE}(?:"type":{SPACE}"function",{SPACE})?'
            rf'"name":{SPACE}"{_NAME}",{SPACE}"parameters":',
            "close_pattern": rf'\}}{SPACE};?{SPACE}(?=\Z|\{{{SPACE}"(?:name|type)")', "content": "json", **_NAMED,
        },
        before='{"name": "NAME", "parameters": ', after="}", separator=None, trigger='"parameters":', stop="<|eom_id|>",
    ),
    CallFormat(
        name="mistral",
        field={
            "open_pattern": rf"\[TOOL_CALLS\]{SPACE}{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]",
            "close_pattern": r"(?=\[TOOL_CALLS\])", "content": "json", **_NAMED,
        },
        before="[TOOL_CALLS]NAME[ARGS]",
    ),
    CallFormat(
        name="mistral",
        field={"open": "[TOOL_CALLS]", "content": "json", **_LISTED},
        first="[TOOL_CALLS] [", before=_JSON_CALL, after="}", separator=", ", last="]",
    ),
    CallFormat(
        name="granite",
        field={"open": "<|tool_call|>", "content": "json", **_LISTED},
        first="<|tool_call|>[", before=_JSON_CALL, after="}", separator=", ", last="]",
    ),
    CallFormat(
        name="olmo3",
        field={"open": "<function_calls>", "close": "</function_calls>", "content": "python-call-list", **_LISTED},
        first="<function_calls>", before="NAME(", after=")", separator="\n", last="</function_calls>",
        keyed=KeyedArguments(before="KEY=", separator=", "), prepare=_lines_as_list,
    ),
    CallFormat(
        name="gemma4",
        field={
            "open_pattern": rf"<\|tool_call>call:{_NAME}", "close": "<tool_call|>", "content": "json",
            "content_args": {"string_delims": [['<|"|>', '<|"|>']], "unquoted_keys": True}, **_NAMED,
        },
        before="<|tool_call>call:NAME{", after="}<tool_call|>", stop="<|tool_response>",
        keyed=KeyedArguments(before="KEY:", separator=",", quote='<|"|>'),
    ),
    CallFormat(
        name="openai",
        field={  # the template names the tool before the channel, and the model after it
            "open_pattern": rf"{_HARMONY_TURN}(?:<\|channel\|>\w+)? to=functions\.{_NAME}(?:<\|channel\|>\w+)?"
            + _HARMONY_TYPE,
            "close": ["<|call|>", "<|end|>"], "content": "json", **_NAMED,
        },
        before="<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>", separator=None,
        trigger=r"to=functions\.", stop="<|call|>", tool_defaults={"description": ""}, one_text=True,
    ),
)  # fmt: skip
