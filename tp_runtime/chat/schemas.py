"""What keyed formats need to know of a parameter's JSON schema, since they write a string with no quotes."""

from __future__ import annotations

import json
import re
from typing import Any

from tp_plugins.errors import RequestError

Json = dict[str, Any]

ANNOTATIONS = frozenset({
    "$comment", "$defs", "$id", "$schema", "default", "definitions", "deprecated", "description", "examples",
    "nullable", "title",
})  # fmt: skip
_MAX_BRANCHES = 64
_NULL = {"type": "null"}
_REFERENCE = re.compile(r'"\$ref": ("(?:[^"\\]|\\.)*")')


def branches(schema: Any, root: Json) -> list[Json]:
    """The alternatives of a schema, each with at most one type. What is not plainly a union stays whole."""
    found: list[Json] = []
    pending = [schema]
    for _ in range(_MAX_BRANCHES):
        if not pending:
            return found
        given = pending.pop()
        one = {key: value for key, value in given.items() if key not in ANNOTATIONS} if isinstance(given, dict) else {}
        if one.keys() == {"anyOf"} and isinstance(one["anyOf"], list):
            pending += one["anyOf"]
        elif one.keys() == {"$ref"} and (target := _definition(one["$ref"], root)) is not None:
            pending.append(target)
        elif isinstance(one.get("type"), list):
            pending += [one | {"type": name} for name in one["type"]]
        else:
            found.append(one)
    return [{}]


def is_text(alternatives: list[Json]) -> bool:
    """Whether the value is any string at all, or perhaps null."""
    return {"type": "string"} in alternatives and all(one in ({"type": "string"}, _NULL) for one in alternatives)


def text_choices(alternatives: list[Json]) -> list[str] | None:
    """The strings that the value may be, if it is one of a list, or perhaps null."""
    choices: list[Any] = []
    for one in alternatives:
        if one.keys() - {"type"} == {"enum"} and one.get("type", "string") == "string" and type(one["enum"]) is list:
            choices += one["enum"]
        elif one != _NULL:
            return None
    return choices if choices and all(isinstance(choice, str) for choice in choices) else None


def loosened(schema: Any, root: Json) -> Json:
    """A schema that can always be enforced, for a value that is written as `schema` would have it."""
    alternatives = branches(schema, root)
    return {"type": "string"} if is_text(alternatives) or text_choices(alternatives) else {}


def has_type(alternatives: list[Json], name: str) -> bool:
    return any(one.get("type") == name for one in alternatives)


def standalone(schema: Json, root: Json) -> Json:
    """A property's schema, with the definitions of `root` that it refers to."""
    whole, pending = dict(schema), [schema]
    seen: set[str] = set()
    while pending:
        for reference in set(map(json.loads, _REFERENCE.findall(json.dumps(pending.pop())))) - seen:
            section, _, name = reference.removeprefix("#/").partition("/")
            if (target := _definition(reference, root)) is None or not isinstance(whole.get(section, {}), dict):
                raise RequestError(f"in this format a $ref must name one of $defs, not {reference!r:.80}")
            whole[section] = whole.get(section, {}) | {name: target}
            seen.add(reference)
            pending.append(target)
    return whole


def _definition(reference: Any, root: Json) -> Any:
    section, _, name = str(reference).removeprefix("#/").partition("/")
    definitions = root.get(section) if section in ("$defs", "definitions") else None
    return definitions.get(name) if isinstance(definitions, dict) else None
