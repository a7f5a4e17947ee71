"""Finds the format of a model's or an adapter's replies from what its chat template renders."""

from __future__ import annotations

import functools
import json
import re
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import regex

from tp_plugins.errors import RequestError
from tp_runtime.chat.calls import CallReader, delimiter
from tp_runtime.chat.conversation import REASONING_KEYS, template_messages
from tp_runtime.chat.formats import CALL_FORMATS, REASONING_FORMATS, CallFormat, ReasoningFormat
from tp_runtime.chat.parser import ReplyParser
from tp_runtime.chat.patterns import UNLIMITED, Patterns, TimedPatterns
from tp_runtime.logger import log
from tp_runtime.tokenizer import Tokenizer

Json = dict[str, Any]
OwnPatterns = Literal["unlimited", "timed", "unused"]  # the regular expressions of a tokenizer's response template

_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}, "required": []}
_FUNCTION: Json = {"name": "probe_tool", "description": "Looks it up.", "parameters": _PARAMETERS}
_CALLED = {"name": "probe_tool", "arguments": {"city": "Probe argument"}}
_SYSTEM, _QUESTION = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Probe question"}
_ANSWER = {"role": "assistant", "content": "Probe answer", "reasoning": "Probe reasoning"}
_CALL = {"role": "assistant", "tool_calls": [{"id": "probe0001", "function": _CALLED}]}
_RESULT = {"role": "tool", "tool_call_id": "probe0001", "content": "Probe result"}
_MAX_RENDERED = 1 << 16  # characters; real templates make a few thousand of a probe
_MAX_CACHED = 1024  # templates for each tokenizer


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    reasoning: ReasoningFormat | None  # None if the template knows of none
    calls: CallFormat | None
    response_template: Json | None  # the tokenizer's own
    patterns: Patterns  # runs its regular expressions
    drops_tools: bool
    drops_calls: bool  # of earlier messages
    drops_results: bool


_detectors: weakref.WeakKeyDictionary[Tokenizer, Callable[..., ReplyFormat]] = weakref.WeakKeyDictionary()


def detect_format(
    tokenizer: Tokenizer, template: str, override: str | None = None, own_patterns: OwnPatterns = "unlimited"
) -> ReplyFormat:
    """`override` names a call format. The result is cached for as long as the tokenizer lives."""
    if tokenizer not in _detectors:
        detect = functools.partial(_detect, weakref.proxy(tokenizer), TimedPatterns())
        _detectors[tokenizer] = functools.lru_cache(_MAX_CACHED)(detect)
    return _detectors[tokenizer](template, override, own_patterns)


def _detect(
    tokenizer: Tokenizer, timed: Patterns, template: str, override: str | None, own_patterns: OwnPatterns
) -> ReplyFormat:
    def render(*messages: Json, prompt: bool = False) -> str:
        """Empty if the template refuses, which it will then say about a real conversation too."""
        tools = [{"type": "function", "function": _FUNCTION}]
        try:
            text = tokenizer.render(template_messages(messages), template, tools=tools, add_generation_prompt=prompt)
        except RequestError as error:
            if "took more than" in str(error):
                raise
            return ""
        return text if len(text) <= _MAX_RENDERED else ""

    opening = [_QUESTION]
    if _FUNCTION["name"] not in (prompt := render(_QUESTION, prompt=True)):
        with_system = render(_SYSTEM, _QUESTION, prompt=True)
        if not prompt or _FUNCTION["name"] in with_system:
            opening, prompt = [_SYSTEM, _QUESTION], with_system
    answered, called, finished = render(*opening, _ANSWER), render(*opening, _CALL), render(*opening, _CALL, _RESULT)
    reply = (called or finished).rpartition(_QUESTION["content"])[2].rstrip()
    reply, end = re.fullmatch(r"(.*?)(<[^<>]*>|\[/?[A-Z_]+\]|)", reply, re.DOTALL).groups()  # type: ignore[union-attr]

    def reads(field: Json, prepare: Callable[[str], str] = str, patterns: Patterns = UNLIMITED) -> bool:
        calls, _ = CallReader(field, [_FUNCTION], prepare, patterns).read(reply, end)
        return [call["function"] for call in calls] == [_CALLED]

    drops_calls = bool(finished) and "Probe argument" not in finished
    candidates = [one for one in CALL_FORMATS if override in (None, one.name)]
    if drops_calls:  # then only its instructions show the format
        fitting = [one for one in candidates if not one.keyed and one.marker in prompt]
    else:
        fitting = [one for one in candidates if reads(one.field, one.prepare)]
    literal = '_pattern"' not in json.dumps(tokenizer.response_template)
    patterns = UNLIMITED if literal or own_patterns == "unlimited" else timed
    own = _own_template(tokenizer, prompt, patterns) if (literal or own_patterns != "unused") and not override else None
    if (
        own
        and fitting
        and not drops_calls
        and not ("tool_calls" in own["fields"] and reads(own["fields"]["tool_calls"], patterns=patterns))
    ):
        own = None  # it was written for another chat template
    shown = prompt + answered + template  # some templates only ever remove reasoning
    known = (one for one in REASONING_FORMATS if one.open.strip() in shown or one.close in shown)
    return ReplyFormat(
        reasoning=next(known, None) or _own_reasoning(own),
        calls=next(iter(fitting or (candidates if override else ())), None),
        response_template=own,
        patterns=patterns,
        drops_tools=bool(prompt) and _FUNCTION["name"] not in prompt,
        drops_calls=drops_calls,
        drops_results=bool(finished) and _RESULT["content"] not in finished,
    )


def _own_template(tokenizer: Tokenizer, prompt: str, patterns: Patterns) -> Json | None:
    """The tokenizer's response template, if it finds the assistant's turn in what this chat template renders."""
    if not (own := tokenizer.response_template):
        return None
    try:
        calls = own["fields"].get("tool_calls")
        ReplyParser(own, "", calls and CallReader(calls, []), patterns=patterns)
        return own if patterns.compile(delimiter(own, "start_anchor")).search(prompt) else None
    except (ValueError, LookupError, TypeError, AttributeError, regex.error) as error:
        log.warning("The response_template in %s is not valid, so it is not used: %r", tokenizer.folder, error)
        return None


def _own_reasoning(own: Json | None) -> ReasoningFormat | None:
    for field in filter(None, map(own["fields"].get, REASONING_KEYS)) if own else ():
        if isinstance(field.get("open"), str) and isinstance(field.get("close"), str):
            return ReasoningFormat(field["open"], field["close"])
    return None
