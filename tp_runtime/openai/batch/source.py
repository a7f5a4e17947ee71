"""The input file."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tp_plugins.errors import ConfigError
from tp_runtime.openai.protocol.bodies import ChatBody, CompletionBody
from tp_runtime.openai.protocol.errors import ApiError
from tp_runtime.openai.protocol.parsing import MAX_BODY_BYTES, parse_object, unsupported
from tp_runtime.openai.protocol.routes import ROUTES

MAX_ID_LENGTH = 1024


class Source:
    """It is read twice: once for its digest and its length, and once for the work."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not os.path.isfile(path):
            raise ConfigError(f"the input {path} {'is not a regular file' if os.path.exists(path) else 'is missing'}")
        self._state = self._stat()
        digest, self.count = hashlib.sha256(), 0
        first, last, has_request = b"", b"", False
        for number, data in self.lines():
            digest.update(b"%d %b\n" % (number, data))
            self.count += 1
            first, last, has_request = first or data, data, has_request or _is_request(data)
        self.digest = digest.hexdigest()[:16]
        if first.startswith(b"[") and (not has_request or (last.endswith(b"]") and not first.endswith(b"]"))):
            raise ConfigError(f"the input {path} is a JSON array, not JSONL; convert it with: jq -c '.[]'")
        if self.count > 1 and not has_request:
            raise ConfigError(
                f"the input {path} is not batch JSONL: none of its {self.count} lines is a whole JSON object with a "
                f"custom_id. It starts with {first[:60]!r}"
            )

    def lines(self) -> Iterator[tuple[int, bytes]]:
        """Each line that is not blank, in UTF-8, with its number. One that is too long is cut just past the limit."""
        try:
            with self.path.open("rb") as raw:
                encoding = json.detect_encoding(raw.read(4)).removesuffix("-sig")  # any line may have a BOM
            errors = "surrogateescape" if encoding == "utf-8" else "surrogatepass"  # a bad character fails one line
            with self.path.open(encoding=encoding, errors=errors) as file:
                for number, line in enumerate(iter(lambda: file.readline(MAX_BODY_BYTES + 1), ""), 1):
                    rest = line
                    while rest and not rest.endswith("\n"):
                        rest = file.readline(MAX_BODY_BYTES)
                    if len(line.removesuffix("\n")) <= MAX_BODY_BYTES:
                        line = line.lstrip("\ufeff").strip()  # files that were joined have a BOM on inner lines
                    if line:
                        yield number, line.encode(errors=errors)
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"cannot read the input {self.path}: {error}") from error

    def check_unchanged(self) -> None:
        if self._stat() != self._state:
            raise ConfigError(f"the input {self.path} changed while the job was running")

    def _stat(self) -> tuple[int, int] | None:
        try:
            state = self.path.stat()
        except OSError:
            return None
        return state.st_size, state.st_mtime_ns


def _is_request(data: bytes) -> bool:
    """Even a faulty one, which gets an error row of its own."""
    try:
        return "custom_id" in parse_object(data)
    except ApiError:
        return False


def custom_id_of(line: dict[str, Any]) -> str:
    custom_id = line.get("custom_id")
    if not isinstance(custom_id, str) or not 0 < len(custom_id) <= MAX_ID_LENGTH:
        raise ApiError(f"custom_id must be a string of 1 to {MAX_ID_LENGTH} characters", param="custom_id")
    return custom_id


def body_of(line: dict[str, Any]) -> CompletionBody | ChatBody:
    method, url = line.get("method", "POST"), line.get("url")
    if str(method).upper() != "POST":
        raise ApiError(f"method must be POST, not {method!r:.80}", param="method")
    kind = ROUTES.get("/" + str(url).strip().strip("/").lower())
    if kind is None:
        raise ApiError(f"url must be {' or '.join(ROUTES)}, not {url!r:.80}", param="url")
    if not isinstance(line.get("body"), dict):
        raise ApiError("body must be a JSON object", param="body")
    body = kind.parse(line["body"]).generation()
    if body.stream:
        raise unsupported("stream", " in a batch")
    return body
