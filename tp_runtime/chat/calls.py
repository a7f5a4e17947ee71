"""Reads the tool calls in the end of a reply."""

from __future__ import annotations

import ast
import itertools
import json
import secrets
import string
from collections.abc import Callable, Iterator
from typing import Any

import regex

from tp_runtime.chat import schemas
from tp_runtime.chat.patterns import UNLIMITED, Patterns

Json = dict[str, Any]

_MAX_FAILURES = 32  # each costs a parse of up to the whole text
_ID_LENGTH = 9  # Mistral's templates refuse any other


def delimiter(field: Json, side: str) -> str | None:
    """The pattern that opens or closes a field of a response template."""
    literals = field.get(side, [])
    ordered = sorted([literals] if isinstance(literals, str) else literals, key=len, reverse=True)
    return field.get(f"{side}_pattern") or "|".join(map(regex.escape, ordered)) or None


class CallReader:
    """`field` is the `tool_calls` of a response template. Values without quotes take their types from `functions`."""

    def __init__(
        self, field: Json, functions: list[Json], prepare: Callable[[str], str] = str, patterns: Patterns = UNLIMITED
    ) -> None:
        self.field, self._prepare, self._patterns = field, prepare, patterns
        self._parameters = {function["name"]: function.get("parameters", {}) for function in functions}
        self._open = patterns.compile(delimiter(field, "open"))
        self._close = patterns.compile(delimiter(field, "close") or r"\Z")
        self._untyped = field.get("content") not in ("json", "python-call-list")

    def read(self, text: str, end: str = "") -> tuple[list[Json], list[str]]:
        """The calls, and the texts around them, with whatever did not parse. `end` is the token that followed."""
        calls: list[Json] = []
        texts, taken, position, failures = [], 0, 0, 0
        while failures < _MAX_FAILURES and position < len(text) and (opening := self._open.search(text, position)):
            position = max(opening.end(), opening.start() + 1)
            for body_end, call_end in itertools.islice(self._endings(text, end, position), _MAX_FAILURES - failures):
                if found := self._parse(opening, text[opening.end() : body_end]):
                    calls += found
                    texts.append(text[taken : opening.start()])
                    taken = position = call_end
                    break
                failures += 1
        return calls, [*texts, text[taken:]]

    def _endings(self, text: str, end: str, start: int) -> Iterator[tuple[int, int]]:
        """Not only the first, which may be inside a string. JSON and Python show by themselves that they are whole."""
        for closing in self._close.finditer(text, start):
            yield closing.span()
        if end and (closing := self._close.search(text + end, start)) and closing.end() > len(text):
            yield closing.start(), len(text)
        if not self._untyped:
            yield len(text), len(text)

    def _parse(self, opening: Any, body: str) -> list[Json]:
        from transformers.utils.chat_parsing import parse_response

        field = {key: value for key, value in self.field.items() if key not in ("close", "close_pattern", "repeats")}
        template = {"start_anchor_pattern": r"\A", "fields": {"tool_calls": field}}
        try:
            self._patterns.check_tags(field.get("content_args", {}), body := self._prepare(body))
            parsed = parse_response(opening[0] + body, self._patterns.load(template), prefix="")["tool_calls"]
            return [self._call(call.get("function", call)) for call in (parsed if type(parsed) is list else [parsed])]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return []

    def _call(self, function: Json) -> Json:
        name, arguments = function["name"], function.get("arguments", {})
        if not (isinstance(name, str) and name and isinstance(arguments, dict)):
            raise ValueError("not a call")
        if self._untyped:
            root = self._parameters.get(name, {})
            arguments = {key: _typed(value, key, root) for key, value in arguments.items()}
        function = {"name": name, "arguments": arguments}
        json.dumps(function, allow_nan=False, ensure_ascii=False).encode()  # or no client could read it
        letters = (secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
        return {"id": "".join(letters), "type": "function", "function": function}


def _typed(text: Any, key: str, root: Json) -> Any:
    """Only the schema tells the string 75001 from the number."""
    properties = root.get("properties")
    if not (isinstance(text, str) and isinstance(properties, dict) and key in properties):
        return text
    alternatives = schemas.branches(properties[key], root)
    if schemas.is_text(alternatives) or schemas.text_choices(alternatives):
        return None if text in ("null", "None") and schemas.has_type(alternatives, "null") else text
    only_strings = all(one.get("type") in ("string", "null") for one in alternatives)
    for read in (json.loads, ast.literal_eval):  # some templates write Python's True and None
        try:
            value = json.loads(json.dumps(read(text.strip())))
        except (ValueError, SyntaxError, TypeError, MemoryError):
            continue
        return text if only_strings and not isinstance(value, str | None) else value
    return text
