"""From bytes to a checked body."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import msgspec

from tp_runtime.openai.protocol.errors import ApiError

MAX_BODY_BYTES = 8 << 20
MAX_DEPTH = 32

_FIELD_AT_FAULT = re.compile(r"(?:at `\$\.|in `\$\.|^Object missing required field `(?=\w+`$))(\w+)")


def parse_object(data: bytes) -> dict[str, Any]:
    too_deep = ApiError(f"the JSON is nested more than {MAX_DEPTH} levels deep", code="invalid_json")
    try:
        value = msgspec.json.decode(data.decode(json.detect_encoding(data)))
    except RecursionError:
        raise too_deep from None
    except (msgspec.DecodeError, ValueError) as error:
        raise ApiError(f"not valid JSON in UTF-8: {error}", code="invalid_json") from None
    if not isinstance(value, dict):
        raise ApiError("expected a JSON object", code="invalid_json")
    if data.count(b"[") + data.count(b"{") > MAX_DEPTH and _too_deep(value):
        raise too_deep
    return value


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        inside = (node.values() if type(node) is dict else node for node in level)
        level = [item for items in inside for item in items if type(item) is dict or type(item) is list]
    return bool(level)


class Body(msgspec.Struct, kw_only=True):
    """A field that is null counts as absent. One that is not declared is refused, unless it changes nothing."""

    ignored: ClassVar[frozenset[str]] = frozenset()  # whatever their value
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {}  # not supported, but with these values they do nothing

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        try:
            return msgspec.convert(cls.declared(given), cls, strict=False)
        except msgspec.ValidationError as error:
            field = _FIELD_AT_FAULT.search(str(error))
            raise ApiError(str(error).replace("`$.", "`"), param=field[1] if field else None) from None

    @classmethod
    def declared(cls, given: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        fields = {}
        for name, value in given.items():
            if value is None or name in cls.ignored:
                continue
            if name in cls.__struct_fields__:
                fields[name] = value
            elif value not in cls.neutral.get(name, ()):
                raise unsupported(prefix + name[:80])
        return fields


def unsupported(param: str, what: str = "") -> ApiError:
    return ApiError(f"{param}{what} is not supported", code="unsupported_parameter", param=param)
