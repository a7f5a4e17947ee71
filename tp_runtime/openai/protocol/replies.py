"""Replies in OpenAI's shape, whole or as the chunks of a stream."""

from __future__ import annotations

import json
import secrets
import time
from collections.abc import Sequence
from typing import Any

import msgspec

from tp_runtime.core.request import Request
from tp_runtime.openai.protocol.bodies import ChatBody, CompletionBody
from tp_runtime.openai.protocol.errors import ApiError
from tp_runtime.openai.protocol.logprobs import CompletionLogprobs, chat_logprobs, prompt_logprobs
from tp_runtime.openai.protocol.models import Models
from tp_runtime.outputs import Completion

Json = dict[str, Any]

_DONE = b"data: [DONE]\n\n"


class Reply:
    """The reply to one body. It counts the tokens that pass through it.

    Make it before the requests are added: one that has finished no longer refers to its adapter.
    """

    def __init__(self, models: Models, body: CompletionBody | ChatBody, requests: Sequence[Request]) -> None:
        self._body, self._tokenizer = body, models.engine.tokenizer_for(requests[0].adapter)
        self._chat, self._has_logprobs = isinstance(body, ChatBody), body.num_top_logprobs is not None
        self._prompts = body.prompts if isinstance(body, CompletionBody) else []
        chat_kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._common_fields: Json = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{secrets.token_hex(16)}",
            "object": chat_kind if self._chat else "text_completion",
            "created": int(time.time()),
            "model": body.model or models.base[0],
        }
        self._as_ids = body.return_tokens_as_token_ids
        self._started: set[int] = set()
        self._logprobs: dict[int, CompletionLogprobs] = {}
        self._prompt_tokens = self._completion_tokens = 0

    def whole(self, outputs: Sequence[Completion]) -> Json:
        choices = [self._choice(index, output) for index, output in enumerate(outputs)]
        return {**self._common_fields, "choices": choices, "usage": self._usage()}

    def events(self, index: int, output: Completion) -> bytes:
        """The server-sent events for what is new in a choice."""
        return b"".join(map(event, self._chunks(index, output)))

    def end(self) -> bytes:
        usage = {**self._common_fields, "choices": [], "usage": self._usage()}
        return (event(usage) if self._body.stream_options.include_usage else b"") + _DONE

    def failure(self, error: ApiError) -> bytes:
        """Ends a stream in place of `end`."""
        return event(error.body()) + _DONE

    def _chunks(self, index: int, output: Completion) -> list[Json]:
        """A chat opens with the role alone. OpenAI's client would count log-probabilities in that chunk twice."""
        if self._chat and index not in self._started:
            opening = {"index": index, "delta": _message(""), "logprobs": None, "finish_reason": None}
            return [self._chunk(opening), self._chunk(self._choice(index, output))]
        return [self._chunk(self._choice(index, output))]

    def _chunk(self, choice: Json) -> Json:
        chunk, options = {**self._common_fields, "choices": [choice]}, self._body.stream_options
        if options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return chunk

    def _usage(self) -> Json:
        prompt, completion = self._prompt_tokens, self._completion_tokens
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    def _choice(self, index: int, output: Completion) -> Json:
        first = index not in self._started
        if first:
            self._started.add(index)
            self._prompt_tokens += 0 if index % self._body.n else len(output.prompt_token_ids)
        self._completion_tokens += len(output.token_ids)
        choice = self._chat_choice(output) if self._chat else self._text_choice(index, output, first)
        called = output.tool_calls and output.finish_reason == "stop"  # a choice's calls all come with its end
        choice["index"], choice["finish_reason"] = index, "tool_calls" if called else output.finish_reason
        if output.stop_reason is not None:
            choice["stop_reason"] = output.stop_reason
        if self._body.return_token_ids:
            choice["token_ids"] = output.token_ids
            choice["prompt_token_ids"] = output.prompt_token_ids if first else None
            choice["adapter_version"] = output.adapter_version
        if isinstance(self._body, CompletionBody) and self._body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = prompt_logprobs(self._tokenizer, output, self._body.prompt_logprobs)
        return choice

    def _chat_choice(self, output: Completion) -> Json:
        logprobs = chat_logprobs(self._tokenizer, output, self._as_ids) if self._has_logprobs else None
        fields = {"content": output.text} if output.content is None else self._parsed(output)
        if self._body.stream:
            return {"delta": fields, "logprobs": logprobs}
        return {"message": _message("") | fields, "logprobs": logprobs}

    def _parsed(self, output: Completion) -> Json:
        assert isinstance(self._body, ChatBody)
        fields: Json = {"content": output.content}
        if not output.content and (output.tool_calls or self._body.stream):
            fields["content"] = None
        if output.reasoning and self._body.include_reasoning:  # clients read one name or the other
            fields["reasoning"] = fields["reasoning_content"] = output.reasoning
        for index, call in enumerate(output.tool_calls):
            written = call | {"function": written_function(call)} | ({"index": index} if self._body.stream else {})
            fields.setdefault("tool_calls", []).append(written)
        return fields

    def _text_choice(self, index: int, output: Completion, first: bool) -> Json:
        prompt, echoed = self._prompts[index // self._body.n], None
        if first and self._body.echo:
            echoed = prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt, special=True)
        if first and self._has_logprobs:
            self._logprobs[index] = CompletionLogprobs(
                self._tokenizer, output.prompt_token_ids, self._body.skip_special_tokens, self._as_ids
            )
        was_text = isinstance(prompt, str) and self._body.add_special_tokens
        logprobs = self._logprobs[index](output, echoed, was_text) if self._has_logprobs else None
        return {"text": (echoed or "") + output.text, "logprobs": logprobs}


def event(value: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(value)


def written_function(call: Json) -> Json:
    """OpenAI's arguments are a string of JSON."""
    return call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}


def _message(content: str) -> Json:
    return {"role": "assistant", "content": content, "refusal": None}
