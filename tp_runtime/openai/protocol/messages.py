"""The messages of a chat request."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from tp_runtime.openai.protocol.errors import ApiError
from tp_runtime.openai.protocol.parsing import Body, unsupported
from tp_runtime.tokenizer.sandbox import MAX_MESSAGES


class TextPart(msgspec.Struct):
    type: Literal["text"]
    text: str


class Function(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(msgspec.Struct, omit_defaults=True):
    function: Function
    id: str | None = None


class Message(Body, kw_only=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] = ""
    name: str = ""
    tool_calls: list[ToolCall] = []
    tool_call_id: str = ""
    reasoning: str = ""
    reasoning_content: str = ""

    # Clients send a reply back with what they have added to it.
    ignored = frozenset({
        "additional_kwargs", "agent", "annotations", "cache_control", "created_at", "id", "index", "metadata", "parsed",
        "provider_specific_fields", "reasoning_details", "response_metadata", "status", "thinking_blocks", "timestamp",
        "type",
    })  # fmt: skip
    neutral = {"images": ([],), "invalid_tool_calls": ([],), "prefix": (False,), "refusal": ("",)}

    def turn(self) -> dict[str, Any]:
        """As chat templates expect it. They know OpenAI's `developer` as `system`."""
        content = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        optional = {
            "name": self.name,
            "reasoning": self.reasoning or self.reasoning_content,
            "tool_calls": msgspec.to_builtins(self.tool_calls),
            "tool_call_id": self.tool_call_id,
        }
        turn = {"role": "system" if self.role == "developer" else self.role, "content": content}
        return turn | {name: value for name, value in optional.items() if value}

    @classmethod
    def declared(cls, given: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        if given.get("role") == "function":
            raise unsupported(f"{prefix}role", " 'function'")
        if given.get("content") is None and given.get("role") != "assistant":
            raise ApiError(f"{prefix}content is missing", param=f"{prefix}content")
        for index, part in enumerate(given["content"] if isinstance(given.get("content"), list) else ()):
            if isinstance(part, dict) and part.get("type", "text") != "text":
                raise unsupported(f"{prefix}content[{index}]", f" of type {part['type']!r:.80}")
        return super().declared(given, prefix)


def declared_messages(fields: dict[str, Any]) -> dict[str, Any]:
    """A body's fields, with `Message.declared` applied to its messages."""
    if not isinstance(messages := fields.get("messages"), list):
        return fields
    check_count(messages, "messages")
    declared = [
        Message.declared(message, f"messages[{index}].") if isinstance(message, dict) else message
        for index, message in enumerate(messages)
    ]
    return fields | {"messages": declared}


def check_count(messages: list[Any], param: str) -> None:
    if len(messages) > MAX_MESSAGES:
        raise ApiError(f"there are {len(messages)} messages, and the limit is {MAX_MESSAGES}", param=param)
