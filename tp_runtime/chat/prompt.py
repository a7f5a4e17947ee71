"""A conversation as a prompt, with the grammar and the parser for its reply."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import regex

from tp_plugins.errors import RequestError
from tp_runtime.chat.calls import CallReader, delimiter
from tp_runtime.chat.conversation import REASONING_KEYS, ChatOptions, template_messages
from tp_runtime.chat.detection import OwnPatterns, ReplyFormat, detect_format
from tp_runtime.chat.formats import SPACE, THINK, ReasoningFormat
from tp_runtime.chat.grammars import ReplyGrammar
from tp_runtime.chat.parser import ReplyParser
from tp_runtime.sampling_params import SamplingParams, StructuredOutputsParams
from tp_runtime.tokenizer import Conversation, Tokenizer

Json = dict[str, Any]
Stage = Literal["before", "reasoning", "answer"]  # where the prompt leaves the assistant's turn


class ChatPrompt:
    """`parser` and `own_patterns` are for `detect_format`, which is not called for a chat that needs no format."""

    def __init__(
        self, tokenizer: Tokenizer, template: str, conversation: Conversation, options: ChatOptions,
        parser: str | None = None, own_patterns: OwnPatterns = "unlimited",
    ) -> None:  # fmt: skip
        self._tokenizer, self._template, self._tools = tokenizer, template, options.tools
        self._override, self._own_patterns = parser, own_patterns
        messages, tools = template_messages(conversation), self._tools.offered
        if any("tool_calls" in message or message["role"] == "tool" for message in messages):
            messages = list(map(self._with_calls_shown, messages))
        if tools and self._format.calls and (defaults := self._format.calls.tool_defaults):
            tools = [tool | {"function": tool["function"] | defaults | tool["function"]} for tool in tools]
        continued = options.continue_final_message
        if continued and "tool_calls" in messages[-1]:
            raise RequestError("continue_final_message would drop the tool_calls of the final message")
        self._begun = messages[-1]["content"] if continued else None
        self.text = tokenizer.render(
            messages, template, options.variables, tools=tools or None, continue_final_message=continued,
            add_generation_prompt=not continued and options.add_generation_prompt is not False,
        )  # fmt: skip
        if tools:
            self._check_tools()

    def sampling_params(self, params: SamplingParams) -> SamplingParams:
        """With the grammar of the whole reply, and the token that ends calls."""
        if not (self._tools.allowed or params.structured_outputs):
            return params
        calls = self._format.calls if self._tools.allowed else None
        if calls and (stop := self._tokenizer.control_token_id(calls.stop)) is not None:
            params = dataclasses.replace(params, stop_token_ids=[*(params.stop_token_ids or ()), stop])
        return dataclasses.replace(params, structured_outputs=self._grammar(params.structured_outputs))

    def parser_factory(self, params: SamplingParams) -> Callable[[], ReplyParser]:
        """`params` are from `sampling_params`. A grammar writes the table's format, so that is what reads it back."""
        found, functions, constrained = self._format, self._tools.allowed, bool(params.structured_outputs)
        own = None if constrained else found.response_template
        if not functions:
            calls = None
        elif own and "tool_calls" in own["fields"]:
            calls = CallReader(own["fields"]["tool_calls"], functions, patterns=found.patterns)
        else:
            assert found.calls
            calls = CallReader(found.calls.field, functions, found.calls.prepare)
        if own:
            anchors = list(found.patterns.compile(delimiter(own, "start_anchor")).finditer(self.text))
            prefix = self.text[anchors[-1].start() :] if anchors else ""
            return functools.partial(ReplyParser, own, prefix, calls, self._tools.parallel, found.patterns)
        # Many fine-tunes learn to write <think> with no help from their template.
        reasoning = found.reasoning or (None if constrained else THINK)
        stage = self._stage(reasoning) if reasoning else "answer"
        fields: Json = {"content": {"close_pattern": reasoning.headers} if reasoning and reasoning.headers else {}}
        if reasoning and stage != "answer":
            opening, closing = regex.escape(reasoning.open), reasoning.close_pattern or regex.escape(reasoning.close)
            fields["reasoning"] = {"open_pattern": rf"\A{SPACE}{opening}", "close_pattern": closing}
        prefix = reasoning.open if reasoning and stage == "reasoning" else ""
        template = {"start_anchor_pattern": r"\A", "fields": fields}
        return functools.partial(ReplyParser, template, prefix, calls, self._tools.parallel)

    @functools.cached_property
    def _format(self) -> ReplyFormat:
        return detect_format(self._tokenizer, self._template, self._override, self._own_patterns)

    def _grammar(self, asked: StructuredOutputsParams | None) -> StructuredOutputsParams | None:
        reasoning, calls = self._format.reasoning, self._format.calls
        if not (asked or self._tools.constrained) or not (reasoning or self._tools.allowed):
            return asked
        if self._tools.allowed and not calls:
            raise RequestError(
                "this chat template's tool calls are in no format that we have a grammar for, so they cannot be "
                "required, strict or combined with a schema"
            )
        grammar, stage = ReplyGrammar(self._tokenizer), self._stage(reasoning) if reasoning else "answer"
        if not reasoning or stage == "answer":
            return grammar.finish(grammar.answer("", asked, self._tools, calls))
        thinking = grammar.reasoning(reasoning, begun=stage == "reasoning")
        return grammar.finish(f"{thinking} {grammar.answer(reasoning.answer, asked, self._tools, calls)}")

    def _stage(self, reasoning: ReasoningFormat) -> Stage:
        """Only the prompt's end counts, since a user may write these markers too."""
        end, begun = self.text.rstrip(), self._begun or ""
        if end.endswith(reasoning.open.strip()) or (reasoning.open in begun and reasoning.close not in begun):
            return "reasoning"
        closed = end.endswith(reasoning.answer or reasoning.close)
        return "answer" if closed or begun.strip() else "before"

    def _with_calls_shown(self, message: Json) -> Json:
        """So that the template shows all of it. Some take calls only as the text that the model wrote."""
        found = self._format
        if message["role"] == "tool" and found.drops_results:
            raise RequestError("the chat template would drop the messages of the role tool")
        if "tool_calls" in message and message.get("reasoning") and found.calls and found.calls.one_text:
            joined = f"{message['reasoning']}\n\n{message['content']}".strip()
            return message | dict.fromkeys(REASONING_KEYS, joined) | {"content": ""}
        if not ("tool_calls" in message and found.drops_calls):
            return message
        if not found.calls or found.calls.keyed:
            raise RequestError("the chat template would drop the tool_calls of earlier messages")
        return message | {"content": message["content"] + found.calls.write(message["tool_calls"])}

    def _check_tools(self) -> None:
        found, names = self._format, (tool["function"]["name"] for tool in self._tools.offered)
        if found.drops_tools or not all(name in self.text for name in names):
            raise RequestError("tools is not supported by this chat template, which would drop the tools in silence")
        if not (found.calls or (found.response_template and "tool_calls" in found.response_template["fields"])):
            raise RequestError(
                "the chat template writes tool calls in no format that we know; name one with tool_call_parser, or "
                "give the tokenizer a response_template"
                + (" with no regular expressions" if self._own_patterns == "unused" else "")
            )
