"""Splits a reply into reasoning, content and tool calls as it is generated."""

from __future__ import annotations

import functools
import json
from dataclasses import dataclass, field
from typing import Any

from tp_runtime.chat.calls import CallReader, delimiter
from tp_runtime.chat.conversation import REASONING_KEYS
from tp_runtime.chat.patterns import UNLIMITED, Patterns

Json = dict[str, Any]
_DELIMITERS = ("open", "open_pattern", "close", "close_pattern")


@dataclass
class Parsed:
    content: str = ""
    reasoning: str = ""
    tool_calls: list[Json] = field(default_factory=list)


class ReplyParser:
    """What `feed` returns adds up to the same, however the reply is cut.

    `template` is a response template, and `prefix` the prompt that it needs to see. Everything from the first call on
    is held until the end, because only then is it known whether that is a call or content.
    """

    def __init__(
        self, template: Json, prefix: str, calls: CallReader | None = None, parallel: bool = True,
        patterns: Patterns = UNLIMITED,
    ) -> None:  # fmt: skip
        from transformers.utils.chat_parsing import ResponseParser

        fields = {name: _as_text(one) for name, one in template["fields"].items() if name != "tool_calls"}
        if calls:
            opening = f"(?P<opening>{delimiter(calls.field, 'open')})"
            fields["tool_calls"] = _as_text({"open_pattern": opening}) | {"transform": ["{opening}", "{content}"]}
        self._parser = ResponseParser(patterns.load(template | {"fields": fields, "defaults": {}}), prefix)
        self._described = fields, calls and calls.field
        self._calls, self._parallel = calls, parallel
        self._reasoned = any(event["field"] in REASONING_KEYS for event in self._parser.initial_events)
        self._begun = {"reasoning": False, "content": False}
        self._spaces = {"reasoning": "", "content": ""}  # held, in case nothing follows

    def reads(self, special_token: str) -> bool:
        """Whether the token, which a completion's text leaves out, must be in what is fed."""
        return special_token in self._markers

    def feed(self, text: str, last: bool = False, end: str = "") -> Parsed:
        """What is now certain. `end` is the token that ended the reply."""
        parsed, events, message = Parsed(), self._parser.feed(text), {}
        if last:
            message, final_events = self._parser.finalize()
            events += final_events
        for event in events:
            self._reasoned |= event["field"] in REASONING_KEYS and not self._begun["content"]
            if event["type"] == "region_chunk" and event["field"] in REASONING_KEYS:
                parsed.reasoning += self._take("reasoning", event["text"])
            elif event["type"] == "region_chunk" and event["field"] == "content":
                parsed.content += self._take("content", event["text"])
        if self._calls and "tool_calls" in message:
            calls, texts = self._calls.read("".join(message["tool_calls"]), end)
            parsed.tool_calls = calls if self._parallel else calls[:1]
            parsed.content += self._take("content", "".join(text for text in texts if text.strip()))
        if last and not parsed.tool_calls:
            parsed.content += self._spaces["content"]
        return parsed

    @functools.cached_property
    def _markers(self) -> str:
        return json.dumps(self._described, ensure_ascii=False).replace("\\", "")

    def _take(self, kind: str, text: str) -> str:
        """Without the white space that a template puts around reasoning, and before calls."""
        text, begun = self._spaces[kind] + text, self._begun[kind]
        if self._reasoned and not begun:
            text = text.lstrip(None if kind == "reasoning" else "\n")
        certain = text if begun and kind == "content" and not self._calls else text.rstrip()
        self._spaces[kind], self._begun[kind] = text[len(certain) :], begun or bool(certain)
        return certain


def _as_text(field: Json) -> Json:
    """A field that cannot fail to parse."""
    delimiters = {key: field[key] for key in _DELIMITERS if key in field}
    return delimiters | {"content_args": {"strip": False}, "transform": "{content}"}
