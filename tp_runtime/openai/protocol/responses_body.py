"""A request to the Responses API, which is answered as a chat. Nothing is stored, so each has its whole history."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tp_runtime.openai.protocol.bodies import IGNORED, ChatBody
from tp_runtime.openai.protocol.errors import ApiError
from tp_runtime.openai.protocol.messages import check_count
from tp_runtime.openai.protocol.parsing import Body, unsupported

Json = dict[str, Any]

_STATEFUL = ("previous_response_id", "conversation", "prompt")
_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
_LOGPROBS = "message.output_text.logprobs"


class Reasoning(msgspec.Struct):
    effort: str | None = None


class Text(msgspec.Struct):
    format: Json | None = None
    verbosity: Literal["medium"] | None = None


class ResponsesBody(Body, kw_only=True, dict=True):
    input: str | Annotated[list[Json], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    tools: list[Json] = []
    text: Text = msgspec.field(default_factory=Text)
    reasoning: Reasoning = msgspec.field(default_factory=Reasoning)
    include: list[str] = []
    metadata: Json = {}
    # The rest are a chat's, which checks them.
    model: str = ""
    stream: bool = False
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    structured_outputs: Json | None = None
    chat_template_kwargs: Json | None = None
    cache_salt: str | None = None

    ignored = IGNORED - {"metadata"} | {"max_tool_calls", "stream_options"}  # the first limits only hosted tools
    neutral = {"background": (False,), "priority": (0,), "top_logprobs": (0,), "truncation": ("disabled",)}

    def __post_init__(self) -> None:
        if _LOGPROBS in self.include:
            raise unsupported("include", f" of {_LOGPROBS}")
        self.generation()  # here, since a large body is parsed off the event loop

    def generation(self) -> ResponsesChat:
        return self._chat

    @classmethod
    def declared(cls, given: Mapping[str, Any], prefix: str = "") -> Json:
        for name in filter(given.get, _STATEFUL):
            message = f"{name} is not supported, since nothing is stored; send the whole history as input"
            raise ApiError(message, code="unsupported_parameter", param=name)
        return super().declared(given, prefix)

    @functools.cached_property
    def _chat(self) -> ResponsesChat:
        shared = {name: getattr(self, name) for name in self.__struct_fields__ if name in ChatBody.__struct_fields__}
        form = self.text.format
        if form and form.get("type") not in ("text", "json_object", "json_schema"):
            raise unsupported("text.format", f" of type {form.get('type')!r:.80}")
        if form and not isinstance(form.get("schema", {}), dict):
            raise ApiError("text.format.schema must be a JSON object", param="text.format")
        chat = ResponsesChat.parse(
            shared
            | {
                "messages": _messages(self.instructions, self.input),
                "max_tokens": self.max_output_tokens,
                "reasoning_effort": self.reasoning.effort,
                "response_format": form
                and {"type": form.get("type"), "json_schema": form if "schema" in form else None},
            }
        )
        chat.echoed = {
            "instructions": self.instructions, "max_output_tokens": self.max_output_tokens, "metadata": self.metadata,
            "parallel_tool_calls": self.parallel_tool_calls, "reasoning": {"effort": self.reasoning.effort},
            "text": {"format": form or {"type": "text"}}, "tool_choice": self.tool_choice, "tools": self.tools,
        }  # fmt: skip
        return chat


class ResponsesChat(ChatBody, kw_only=True):
    echoed: Json = {}  # the fields of the request that a response repeats

    format_field = "text.format"

    @property
    def needs_parsing(self) -> bool:
        return True


def _messages(instructions: str | None, given: str | list[Json]) -> list[Json]:
    """The items of one turn of the assistant's become one message, as do the instructions and a system message."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    check_count(items, "input")
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for index, item in enumerate(items):
        message = _message(item, f"input[{index}]")
        if messages and messages[-1]["role"] == message["role"] in ("system", "assistant"):
            last = messages[-1]
            last.setdefault("tool_calls", []).extend(message.get("tool_calls", ()))
            for key in ("content", "reasoning"):
                last[key] = "\n\n".join(filter(None, (last.get(key), message.get(key))))
        else:
            messages.append(message)
    return messages


def _message(item: Json, where: str) -> Json:
    kind = item.get("type") or "message"
    if kind == "message":
        if item.get("role") not in ("system", "developer", "user", "assistant"):
            raise ApiError(f"{where}.role must be system, developer, user or assistant", param=f"{where}.role")
        return {"role": item["role"].replace("developer", "system"), "content": _text(item, "content", where)}
    if kind == "reasoning":
        texts = (_text(item, key, where) for key in ("content", "summary") if item.get(key))
        return {"role": "assistant", "reasoning": next(texts, "")}
    if kind == "function_call":
        call_id, name, arguments = (_text(item, key, where) for key in ("call_id", "name", "arguments"))
        return {
            "role": "assistant",
            "tool_calls": [{"id": call_id, "function": {"name": name, "arguments": arguments}}],
        }
    if kind == "function_call_output":
        return {"role": "tool", "tool_call_id": _text(item, "call_id", where), "content": _text(item, "output", where)}
    raise unsupported(where, f" of type {kind!r:.80}")


def _text(item: Json, key: str, where: str) -> str:
    value, where = item.get(key), f"{where}.{key}"
    if isinstance(value, str):
        return value
    if not isinstance(value, list) or not all(isinstance(part, dict) for part in value):
        raise ApiError(f"{where} must be a string, or a list of parts", param=where)
    for index, part in enumerate(value):
        if part.get("type") not in _TEXT_PARTS or not isinstance(part.get("text"), str):
            raise unsupported(f"{where}[{index}]", f" of type {part.get('type')!r:.80}")
    return "\n".join(part["text"] for part in value)
