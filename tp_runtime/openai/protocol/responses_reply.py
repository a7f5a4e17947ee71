"""A reply of the Responses API, whole or as its events."""

from __future__ import annotations

import itertools
import secrets
import time
from collections.abc import Sequence
from typing import Any

from tp_runtime.core.request import Request
from tp_runtime.openai.protocol.errors import ApiError
from tp_runtime.openai.protocol.models import Models
from tp_runtime.openai.protocol.replies import event, written_function
from tp_runtime.openai.protocol.responses_body import ResponsesChat
from tp_runtime.outputs import Completion

Json = dict[str, Any]

# For each kind of item with text: its id's prefix, its own fields, its one part, and the fields of its text's events.
_TEXT_ITEMS: dict[str, tuple[str, Json, Json, Json]] = {
    "reasoning": ("rs", {"summary": []}, {"type": "reasoning_text"}, {}),
    "message": ("msg", {"role": "assistant"}, {"type": "output_text", "annotations": []}, {"logprobs": []}),
}


class ResponsesReply:
    """It has the methods of `Reply`. A whole reply is what the last event of a stream holds."""

    def __init__(self, models: Models, body: ResponsesChat, requests: Sequence[Request]) -> None:
        (request,) = requests
        self._tokenizer, self._stream = models.engine.tokenizer_for(request.adapter), body.stream
        self._response: Json = {
            "id": _new_id("resp"), "object": "response", "created_at": int(time.time()), "status": "in_progress",
            "model": body.model or models.base[0], "output": [], "error": None, "incomplete_details": None,
            "temperature": request.params.temperature, "top_p": request.params.top_p, "store": False, "usage": None,
            **body.echoed,
        }  # fmt: skip
        self._num_input_tokens, self._num_output_tokens = request.num_prompt_tokens, 0
        self._open: Json | None = None  # the item whose text is growing
        self._texts: list[str] = []
        self._events: list[bytes] = []
        self._numbers = itertools.count()
        self._emit("created", response=self._response)
        self._emit("in_progress", response=self._response)

    def whole(self, outputs: Sequence[Completion]) -> Json:
        self.events(0, *outputs)
        return self._response

    def events(self, index: int, output: Completion) -> bytes:
        self._num_output_tokens += len(output.token_ids)
        for kind, text in (("reasoning", output.reasoning), ("message", output.content)):
            if text:
                self._add_text(kind, text)
        for call in output.tool_calls:
            self._add_call(call)
        if output.finish_reason:
            self._finish("completed" if output.finish_reason == "stop" else "incomplete")
        return self._take_events()

    def end(self) -> bytes:
        return b""

    def failure(self, error: ApiError) -> bytes:
        self._response |= {"status": "failed", "error": {"code": "server_error", "message": error.message}}
        self._emit("failed", response=self._response)
        return self._take_events()

    def _add_text(self, kind: str, text: str) -> None:
        prefix, fields, part, event_fields = _TEXT_ITEMS[kind]
        if not self._open or self._open["type"] != kind:
            self._open = self._add_item({"id": _new_id(prefix), "type": kind, "content": [], **fields})
            self._emit("content_part.added", **self._place(), content_index=0, part=part | {"text": ""})
        self._texts.append(text)
        self._emit(f"{part['type']}.delta", **self._place(), content_index=0, delta=text, **event_fields)

    def _close_text(self, status: str = "completed") -> None:
        if self._open:
            _, _, part, event_fields = _TEXT_ITEMS[self._open["type"]]
            part = part | {"text": "".join(self._texts)}
            self._emit(f"{part['type']}.done", **self._place(), content_index=0, text=part["text"], **event_fields)
            self._emit("content_part.done", **self._place(), content_index=0, part=part)
            self._close_item(content=[part], status=status)
            self._open, self._texts = None, []

    def _add_call(self, call: Json) -> None:
        name, arguments = written_function(call).values()
        self._add_item(
            {"id": _new_id("fc"), "type": "function_call", "call_id": call["id"], "name": name, "arguments": ""}
        )
        self._emit("function_call_arguments.delta", **self._place(), delta=arguments)
        self._emit("function_call_arguments.done", **self._place(), name=name, arguments=arguments)
        self._close_item(arguments=arguments, status="completed")

    def _add_item(self, item: Json) -> Json:
        self._close_text()
        item["status"] = "in_progress"
        self._response["output"].append(item)
        self._emit("output_item.added", output_index=len(self._response["output"]) - 1, item=item)
        return item

    def _close_item(self, **fields: Any) -> None:
        items = self._response["output"]
        items[-1] |= fields
        self._emit("output_item.done", output_index=len(items) - 1, item=items[-1])

    def _finish(self, status: str) -> None:
        if not self._response["output"]:
            self._add_text("message", "")
        self._close_text(status)
        thoughts = "".join(
            item["content"][0]["text"] for item in self._response["output"] if item["type"] == "reasoning"
        )
        inputs, outputs = self._num_input_tokens, self._num_output_tokens
        self._response["status"] = status
        self._response["incomplete_details"] = {"reason": "max_output_tokens"} if status == "incomplete" else None
        self._response["usage"] = {
            "input_tokens": inputs, "output_tokens": outputs, "total_tokens": inputs + outputs,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": min(len(self._tokenizer.encode(thoughts, False)), outputs)},
        }  # fmt: skip
        self._emit(status, response=self._response)

    def _place(self) -> Json:
        return {"item_id": self._response["output"][-1]["id"], "output_index": len(self._response["output"]) - 1}

    def _emit(self, name: str, /, **fields: Any) -> None:
        """It is encoded at once, because items change."""
        if self._stream:
            data = {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}
            self._events.append(f"event: response.{name}\n".encode() + event(data))

    def _take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"
