"""Runs the regular expressions of response templates. Replies share one thread, so an adapter's get limited time."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import regex

from tp_plugins.errors import RequestError

Json = dict[str, Any]
_Result = TypeVar("_Result")

_MAX_SECONDS = 2.0  # of CPU time at once
_SHARE = 0.2  # of the time, in the long run


class Patterns:
    """For our own formats and the model's, which run with no limit."""

    def compile(self, pattern: str | None) -> Any:
        return regex.compile(pattern, regex.DOTALL)

    def load(self, template: Json) -> Any:
        """A response template, for transformers' parser."""
        return template

    def check_tags(self, content_args: Json, text: str) -> None:
        """Before transformers reads `text` with these arguments."""


UNLIMITED = Patterns()


class TimedPatterns(Patterns):
    """All the replies of one tokenizer draw on one token bucket, so more requests buy no more time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seconds, self._filled = _MAX_SECONDS, time.monotonic()

    def compile(self, pattern: str | None) -> Any:
        return _TimedPattern(super().compile(pattern), self)

    def load(self, template: Json) -> Any:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        loaded = load_response_template(template)
        loaded.start_anchor_re = _TimedPattern(loaded.start_anchor_re, self)
        for field in loaded.fields.values():
            field.open_re, field.close_re = (
                one and _TimedPattern(one, self) for one in (field.open_re, field.close_re)
            )
        return loaded

    def check_tags(self, content_args: Json, text: str) -> None:
        """Transformers takes a `tag_pattern` only as a string, so it is tried here first, as are those nested in it."""
        if pattern := content_args.get("tag_pattern"):
            values = [tag.groupdict().get("value") or "" for tag in self.compile(pattern).finditer(text)]
        else:
            lines = text.split(content_args.get("line_sep", "\n"))
            values = [line.partition(content_args.get("kv_sep", ":"))[2].strip() for line in lines]
        by_capture = (content_args.get("value_parser_by") or {}).get("parsers", {})
        for parser in filter(None, [content_args.get("value_parser"), *by_capture.values()]):
            for value in values:
                self.check_tags(parser.get("args", {}), value)

    def run(self, match: Callable[[float], _Result]) -> _Result:
        """`match` is given its timeout."""
        with self._lock:
            now = time.monotonic()
            self._seconds, self._filled = min(self._seconds + (now - self._filled) * _SHARE, _MAX_SECONDS), now
            seconds = self._seconds
        start = time.thread_time()
        try:
            if seconds <= 0:
                raise TimeoutError
            return match(seconds)
        except TimeoutError:
            raise RequestError(
                "the regular expressions of the adapter's response_template are too slow: they may take "
                f"{_MAX_SECONDS:g} s of CPU time at once, and {_SHARE:.0%} of the time"
            ) from None
        finally:
            with self._lock:
                self._seconds -= time.thread_time() - start


class _TimedPattern:
    """The methods of a compiled pattern that the parsers call."""

    def __init__(self, pattern: Any, patterns: TimedPatterns) -> None:
        self._pattern, self._run = pattern, patterns.run

    def search(self, text: str, start: int = 0, partial: bool = False) -> Any:
        return self._run(lambda seconds: self._pattern.search(text, start, partial=partial, timeout=seconds))

    def match(self, text: str, start: int = 0, partial: bool = False) -> Any:
        return self._run(lambda seconds: self._pattern.match(text, start, partial=partial, timeout=seconds))

    def finditer(self, text: str, start: int = 0) -> list[Any]:
        return self._run(lambda seconds: list(self._pattern.finditer(text, start, timeout=seconds)))
