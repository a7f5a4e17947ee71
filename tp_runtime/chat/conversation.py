"""Messages and tools, checked and put in the shape that chat templates expect."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tp_plugins.errors import RequestError

Json = dict[str, Any]
Tools = Sequence[Mapping[str, Any] | Callable[..., Any]]
ToolChoice = str | Mapping[str, Any]

MAX_TOOLS = 512
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # clients and templates each know some of these
_TOOL_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class ToolUse:
    """The tools that a reply may call. There are none under `tool_choice="none"`."""

    offered: list[Json] = field(default_factory=list)  # for the prompt
    allowed: list[Json] = field(default_factory=list)  # the `function` of each that may be called
    required: bool = False
    parallel: bool = True

    @classmethod
    def of(cls, tools: Tools | None, choice: ToolChoice = "auto", parallel: bool = True) -> ToolUse:
        if not isinstance(tools, list | tuple | None) or len(tools or ()) > MAX_TOOLS:
            raise RequestError(f"tools must be a list of at most {MAX_TOOLS} tools")
        offered = [_tool(tool, f"tools[{index}]") for index, tool in enumerate(tools or ())]
        functions = {tool["function"]["name"]: tool["function"] for tool in offered}
        if len(functions) < len(offered):
            raise RequestError("tools must have different names")
        if choice == "none":
            return cls()
        if choice == "auto" or (choice == "required" and offered):
            return cls(offered=offered, allowed=[*functions.values()], required=choice == "required", parallel=parallel)
        named = choice.get("function", choice) if isinstance(choice, Mapping) else {"name": choice}
        name = named.get("name") if isinstance(named, Mapping) else None
        if not isinstance(name, str) or name not in functions:
            expected = (
                "auto, none, required or the name of one of the tools" if offered else "auto or none without tools"
            )
            raise RequestError(f"tool_choice must be {expected}, not {choice!r:.80}")
        return cls(offered=offered, allowed=[functions[name]], required=True, parallel=False)

    @property
    def constrained(self) -> bool:
        return self.required or any(function.get("strict") for function in self.allowed)


@dataclass(frozen=True)
class ChatOptions:
    """How a conversation becomes a prompt."""

    tools: ToolUse = field(default_factory=ToolUse)
    variables: Mapping[str, Any] | None = None  # for the template
    add_generation_prompt: bool | None = None  # None adds it, unless the final message is continued
    continue_final_message: bool = False
    add_special_tokens: bool = False
    adapter_patterns: bool = True  # whether an adapter's response template may run regular expressions, which can stall

    def __post_init__(self) -> None:
        if self.add_generation_prompt and self.continue_final_message:
            raise RequestError("continue_final_message and add_generation_prompt cannot both be true")
        if not isinstance(self.variables, Mapping | None):
            raise RequestError(f"chat_template_kwargs must be a dict, not {type(self.variables).__name__}")


def template_messages(conversation: Any) -> list[Json]:
    """From OpenAI's shape or transformers'. Keys that we do not know go to the template as they are."""
    well_formed = isinstance(conversation, Sequence) and all(
        isinstance(message, Mapping) and isinstance(message.get("role"), str) for message in conversation
    )
    if not conversation or not well_formed:
        raise RequestError("a conversation is a list of one or more messages, each with a role and content string")
    messages: list[Json] = []
    called: dict[str, str] = {}  # the tool of each call, by its id
    for index, given in enumerate(conversation):
        message = {**given, "content": _text(given, f"messages[{index}]")}
        if reasoning := next(filter(None, map(given.get, REASONING_KEYS)), None):
            message |= dict.fromkeys(REASONING_KEYS, reasoning)
        else:
            message = {key: value for key, value in message.items() if key not in REASONING_KEYS or value is not None}
        if calls := message.pop("tool_calls", None):  # some templates take an empty list for a call
            if not isinstance(calls, list | tuple):
                raise RequestError(f"messages[{index}].tool_calls must be a list")
            message["tool_calls"] = [
                _call(call, f"messages[{index}].tool_calls[{at}]") for at, call in enumerate(calls)
            ]
            called |= {str(call["id"]): call["function"]["name"] for call in message["tool_calls"] if "id" in call}
        if name := called.get(str(message.get("tool_call_id"))):
            message.setdefault("name", name)
        messages.append(message)
    return messages


def _text(message: Mapping[str, Any], where: str) -> str:
    content = message.get("content")
    if isinstance(content, str):
        return content
    if content is None and message["role"] == "assistant":
        return ""
    if not isinstance(content, list | tuple):
        raise RequestError(f"{where} must have a role and content string")
    for index, part in enumerate(content):
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        if kind != "text" or not isinstance(part.get("text"), str):
            raise RequestError(f"{where}.content[{index}] is of type {kind!r:.80}, but only text is supported")
    return "\n".join(part["text"] for part in content)


def _call(call: Any, where: str) -> Json:
    call = call.model_dump() if hasattr(call, "model_dump") else call  # as OpenAI's client returns it
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f"{where} must have a function with a name")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{where} has arguments that are not JSON: {error}") from None
    if not isinstance(arguments, Mapping):
        raise RequestError(f"{where} has arguments that are not a JSON object")
    return {**call, "type": "function", "function": {"name": function["name"], "arguments": dict(arguments)}}


def _tool(tool: Any, where: str) -> Json:
    if inspect.isfunction(tool) or inspect.ismethod(tool):
        from transformers.utils import get_json_schema

        try:
            tool = get_json_schema(tool)
        except Exception as error:  # it has several classes, with no common base
            raise RequestError(f"{where}: {error}") from None
    if not isinstance(tool, Mapping) or tool.get("type", "function") != "function":
        kind = tool.get("type") if isinstance(tool, Mapping) else type(tool).__name__
        raise RequestError(f"{where} is of type {kind!r:.80}, but only functions are supported")
    function = tool.get("function", {key: value for key, value in tool.items() if key != "type"})
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(name, str) or not _TOOL_NAME.fullmatch(name):
        raise RequestError(f"{where} needs a name of 1 to 128 letters, digits, '_', '-' and '.', not {name!r:.80}")
    function = {key: value for key, value in function.items() if value is not None}
    parameters = function.get("parameters", {})
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise RequestError(f"{where} needs parameters that are the JSON schema of an object")
    return {"type": "function", "function": function}
