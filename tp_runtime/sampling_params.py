"""How a request chooses its tokens and when it ends."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping, MutableSequence, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from tp_plugins.errors import RequestError

MAX_SAMPLES = 1024
MAX_LOGPROBS = 100
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_GRAMMAR_LENGTH = 1 << 19  # characters


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """What the answer must be. Give exactly one field; docs/structured-outputs.md describes each."""

    json: Mapping[str, Any] | str | type | None = field(default=None, hash=False)
    regex: str | None = None
    choice: Sequence[str] | None = field(default=None, hash=False)
    grammar: str | None = None
    json_object: bool | None = None

    def __post_init__(self) -> None:
        given = {name: value for name, value in vars(self).items() if value is not None and value is not False}
        if len(given) != 1:
            names = ", ".join(vars(self))
            raise RequestError(f"structured outputs take exactly one of {names}, not {' and '.join(given) or 'none'}")
        ((name, value),) = given.items()
        expected, as_text = _CONSTRAINTS[name]
        try:
            text = as_text(value)
            text.encode()
        except (TypeError, ValueError, AttributeError, RecursionError) as error:
            cause = f" ({error})" if isinstance(error, ValueError | RecursionError) else ""
            raise RequestError(f"{name} must be {expected}, not {value!r:.80}{cause}") from None
        if len(text) > MAX_GRAMMAR_LENGTH:
            raise RequestError(f"{name} has {len(text)} characters, and the limit is {MAX_GRAMMAR_LENGTH}")
        object.__setattr__(self, "_kind_and_text", (name.removesuffix("_object"), text))

    @property
    def _constraint(self) -> tuple[str, str]:
        """As it was when it was checked: `json`, `regex`, `choice` or `grammar`, and its text."""
        return vars(self)["_kind_and_text"]


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """docs/api.md describes each field."""

    max_tokens: int | None = 16  # None goes on to the end of the context
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    stop: str | Sequence[str] | None = ()
    stop_token_ids: Sequence[int] | None = ()
    ignore_eos: bool = False
    logprobs: int | None = 0
    prompt_logprobs: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)
    n: int = 1
    min_p: float = 0.0
    min_tokens: int = 0
    structured_outputs: StructuredOutputsParams | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    detokenize: bool = True

    def __post_init__(self) -> None:
        for name, (expected, holds) in _RULES.items():
            if not holds(value := getattr(self, name)):
                raise RequestError(f"{name} must be {expected}, not {value!r:.80}")
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            raise RequestError("max_tokens must be at least 1, unless prompt_logprobs is set")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens={self.min_tokens} is more than max_tokens={self.max_tokens}")
        if self.stop and not self.detokenize:
            raise RequestError("stop strings need text, but detokenize is False; use stop_token_ids")
        for name in ("stop", "stop_token_ids", "logit_bias"):  # what was checked must not change under a request
            if isinstance(value := getattr(self, name), MutableSequence | Mapping):
                object.__setattr__(self, name, dict(value) if isinstance(value, Mapping) else list(value))

    @property
    def _stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())


def _integer(value: Any, low: float = 0, high: float = 2**63 - 1) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= high


def _number(value: Any, low: float, high: float) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and low <= value <= high  # type: ignore[operator]


def _stops(value: Any) -> bool:
    stops = [value] if isinstance(value, str) else () if value is None else value
    if not isinstance(stops, Sequence) or len(stops) > MAX_STOPS:
        return False
    return all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in stops)


def _bias(value: Any) -> bool:
    return isinstance(value, Mapping) and all(_integer(key) and _number(bias, -100, 100) for key, bias in value.items())


def _schema_text(value: Any) -> str:
    schema = value.model_json_schema() if isinstance(value, type) else value  # type: ignore[attr-defined]
    schema = json.loads(schema.removeprefix("\ufeff")) if isinstance(schema, str) else schema
    return json.dumps({**schema}, allow_nan=False, ensure_ascii=False)


def _choice_text(value: Any) -> str:
    if isinstance(value, str) or not value or not all(isinstance(choice, str) for choice in value):
        raise TypeError
    return json.dumps(list(value), ensure_ascii=False)


_CONSTRAINTS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "json": ("a JSON schema, as a dict, a string or a Pydantic class", _schema_text),
    "regex": ("a string", lambda v: v),
    "choice": ("a list of one or more strings", _choice_text),
    "grammar": ("a string", lambda v: v),
    "json_object": ("True", lambda v: '{"type": "object"}' if v is True else None),
}
_FLAG = "True or False", lambda v: isinstance(v, bool)
_ALTERNATIVES = f"None or an integer from 0 to {MAX_LOGPROBS}", lambda v: v is None or _integer(v, 0, MAX_LOGPROBS)
_PENALTY = "a number from -2 to 2", lambda v: _number(v, -2, 2)
_RULES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "n": (f"an integer from 1 to {MAX_SAMPLES}", lambda v: _integer(v, 1, MAX_SAMPLES)),
    "max_tokens": ("None or a positive integer", lambda v: v is None or _integer(v)),
    "temperature": ("a number from 0 to 1000", lambda v: _number(v, 0, 1000)),
    "top_k": ("a positive integer, or 0 or -1 for no limit", lambda v: _integer(v, -1)),
    "top_p": ("a number above 0 and at most 1", lambda v: _number(v, 0, 1) and v > 0),
    "seed": ("None or an integer", lambda v: v is None or _integer(v, -math.inf, math.inf)),
    "stop": (f"up to {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters", _stops),
    "stop_token_ids": (
        "a list of token ids",
        lambda v: v is None or (isinstance(v, Sequence) and all(map(_integer, v))),
    ),
    "ignore_eos": _FLAG,
    "skip_special_tokens": _FLAG,
    "include_stop_str_in_output": _FLAG,
    "detokenize": _FLAG,
    "min_p": ("a number from 0 to 1", lambda v: _number(v, 0, 1)),
    "min_tokens": ("0 or a positive integer", _integer),
    "structured_outputs": (
        "None or a StructuredOutputsParams",
        lambda v: v is None or isinstance(v, StructuredOutputsParams),
    ),
    "logprobs": _ALTERNATIVES,
    "prompt_logprobs": _ALTERNATIVES,
    "presence_penalty": _PENALTY,
    "frequency_penalty": _PENALTY,
    "repetition_penalty": ("a number from 0.01 to 100", lambda v: _number(v, 0.01, 100)),
    "logit_bias": ("a mapping from token ids to numbers from -100 to 100", lambda v: v is None or _bias(v)),
}
