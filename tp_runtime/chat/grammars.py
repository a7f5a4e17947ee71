"""Writes a chat's whole reply as one Lark grammar: free reasoning, and then calls or the answer that was asked for."""

from __future__ import annotations

import json
import re
from typing import Any

from llguidance import regex_to_lark

from tp_plugins.errors import RequestError
from tp_runtime.chat import schemas
from tp_runtime.chat.conversation import ToolUse
from tp_runtime.chat.formats import MARKER, CallFormat, KeyedArguments, ReasoningFormat
from tp_runtime.grammar import lark_expression
from tp_runtime.sampling_params import MAX_GRAMMAR_LENGTH, StructuredOutputsParams
from tp_runtime.tokenizer import Tokenizer

Json = dict[str, Any]

_ANY = "/(?s:.*)/"
_PRINTABLE = r"/[^\x00-\x08]*/"  # transformers' parser keeps some of the others for its own use
# JSON's lexemes stay apart, as they are in a JSON answer that may come in place of a call.
_PIECES = re.compile(rf'{MARKER.pattern}|("[\w.-]*"|[{{}}\[:,])')
_KEYED_KEYWORDS = schemas.ANNOTATIONS | {"type", "properties", "required", "additionalProperties"}


class ReplyGrammar:
    """Each method returns a Lark expression, and adds the rules that it needs."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules: dict[tuple[str, str], str] = {}  # the name of each body and its options
        self._length = 0

    def finish(self, start: str) -> StructuredOutputsParams:
        rules = (f"{name}{options}: {body}" for (body, options), name in self._rules.items())
        return StructuredOutputsParams(grammar="\n".join([f"start: {start}", *rules]))

    def reasoning(self, reasoning: ReasoningFormat, begun: bool) -> str:
        rest = self._until(reasoning.close) + ("" if reasoning.answer else r" /\n\n?/?")
        return rest if begun else f"({self._literal(reasoning.open)} {rest})?"

    def answer(
        self, header: str, asked: StructuredOutputsParams | None, tools: ToolUse, calls: CallFormat | None
    ) -> str:
        """`header` comes before content, and not before calls."""
        if not (tools.allowed and calls):
            assert asked
            return f"{self._literal(header)} {self._rule(lark_expression(asked))}"
        if tools.required:
            return self._calls(tools, calls, after_text=False)
        if asked:
            content, called = self._rule(lark_expression(asked)), self._calls(tools, calls, after_text=False)
        else:
            content, called = self._plain_content(calls), self._calls(tools, calls, after_text=not calls.trigger)
        return self._rule(f"{self._literal(header)} {content} | {called}")

    def _plain_content(self, calls: CallFormat) -> str:
        """The lexer never goes back, so content cannot begin as a call without a marker does."""
        text = _without(calls.trigger or re.escape(calls.marker))
        if calls.trigger and calls.before.startswith("{"):
            text += " & /([^{](?s:.*))?/"
        return self._terminal(text)

    def _calls(self, tools: ToolUse, calls: CallFormat, after_text: bool) -> str:
        head, quote, tail = re.split(r'("?)NAME\1', calls.before)
        each = (
            f"{self._literal(quote + one['name'] + quote + tail)} {self._arguments(one, calls, tools.required)}"
            for one in tools.allowed
        )
        call = self._rule(f"({' | '.join(each)}) {self._literal(calls.after)}")
        opening = (self._until if after_text else self._literal)(calls.first + head)
        several = tools.parallel and calls.separator is not None
        between = (self._literal if head else self._string)(f"{calls.separator}{head}")
        others = f"({between} {call})*" if several else ""
        return f"{opening} {call} {others} {self._literal(calls.last)}"

    def _arguments(self, function: Json, calls: CallFormat, forced: bool) -> str:
        schema = {"type": "object"} | function.get("parameters", {"properties": {}})
        properties, required = schema.get("properties", {}), schema.get("required", [])
        try:
            if not (isinstance(properties, dict) and isinstance(required, list) and all(map(_is_key, required))):
                raise RequestError("properties must be an object, and required a list of its keys")
            if not (forced or function.get("strict")):
                loose = {key: schemas.loosened(one, schema) for key, one in properties.items()}
                schema = {"properties": loose} if calls.keyed else {"type": "object"}
            elif "properties" in schema and schema.keys() <= _KEYED_KEYWORDS and set(required) <= properties.keys():
                schema.setdefault("additionalProperties", False)  # a function would not know what to do with them
            return self._keyed(schema, calls.keyed) if calls.keyed else self._json(schema)
        except RequestError as error:
            raise RequestError(f"the parameters of the tool {function['name']}: {error}") from None

    def _keyed(self, schema: Json, keyed: KeyedArguments) -> str:
        """The properties in order. From the last back, `rest` follows another argument and `first` does not."""
        for keyword in sorted(schema.keys() - _KEYED_KEYWORDS):
            raise RequestError(f"{keyword} cannot be enforced at the top, since this format's arguments are not JSON")
        properties, required = dict(schema.get("properties", {})), set(schema.get("required", ()))
        properties |= dict.fromkeys(sorted(required - properties.keys()), schema.get("additionalProperties", {}))
        first = rest = ""
        for key, one in reversed(properties.items()):
            if not re.fullmatch(keyed.key_pattern, key):
                raise RequestError(f"this format cannot write the name {key!r:.80}")
            before, _, after = keyed.before.partition("KEY")
            argument = self._rule(f"{self._string(before + key + after)} {self._value(one, schema, keyed)}")
            separated = f"{self._literal(keyed.separator)} {argument}"
            if key in required:
                first, rest = self._rule(f"{argument} {rest}"), self._rule(f"{separated} {rest}")
            else:
                first = self._rule(f"{argument} {rest} | {first}" if first else f"({argument} {rest})?")
                rest = self._rule(f"({separated})? {rest}")
        return first

    def _value(self, schema: Any, root: Json, keyed: KeyedArguments) -> str:
        """With what follows it. A string with further rules is written as JSON, which `CallReader` expects."""
        alternatives, quote, after = schemas.branches(schema, root), keyed.quote, self._literal(keyed.after)
        null = f' | "null" {after}' if schemas.has_type(alternatives, "null") else ""
        if quote is not None and schemas.is_text(alternatives):
            text = self._until(quote or keyed.after.lstrip(), _PRINTABLE)
            return f"({self._literal(quote)} {text}{null if quote else ''})"
        if quote is not None and (choices := schemas.text_choices(alternatives)):
            each = " | ".join(map(self._string, choices))
            return f"({self._literal(quote)} ({each}) {self._literal(quote)} {after}{null})"
        if schema is not True and not isinstance(schema, dict):
            raise RequestError(f"a property's schema must be an object, not {schema!r:.80}")
        return f"{self._json({} if schema is True else schemas.standalone(schema, root))} {after}"

    def _json(self, schema: Json) -> str:
        return self._rule(lark_expression(StructuredOutputsParams(json=schema)))

    def _until(self, end: str, text: str = _ANY) -> str:
        """Any text, and then `end`. The marker that it begins with is not in the text, even as ordinary tokens."""
        marker = match[0] if (match := MARKER.match(end)) else end
        if self._tokenizer.control_token_id(marker) is None:
            return f"{self._rule(f'{text} {self._string(marker)}', '[lazy]')} {self._literal(end.removeprefix(marker))}"
        return f"{self._terminal(_without(re.escape(marker), text))} {self._literal(end)}"

    def _literal(self, text: str) -> str:
        return " ".join(map(self._piece, filter(None, _PIECES.split(text))))

    def _piece(self, text: str) -> str:
        if text.isspace():  # trainers' templates differ in it
            return self._string(text) + "?"
        token = self._tokenizer.control_token_id(text)
        return self._string(text) if token is None else f"<[{token}]>"

    def _string(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    def _rule(self, body: str, options: str = "") -> str:
        self._length += len(body)
        if self._length > MAX_GRAMMAR_LENGTH:
            raise RequestError(f"the grammar of the reply would have more than {MAX_GRAMMAR_LENGTH} characters")
        return self._rules.setdefault((body, options), f"rule_{len(self._rules)}")

    def _terminal(self, body: str) -> str:
        return self._rules.setdefault((body, ""), f"TEXT_{len(self._rules)}") + "?"


def _without(pattern: str, text: str = _ANY) -> str:
    return f"{text} & ~/(?s:.*)(?:{regex_to_lark(pattern)})(?s:.*)/"


def _is_key(value: Any) -> bool:
    return isinstance(value, str)
