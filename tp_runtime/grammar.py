"""Compiles structured outputs with llguidance, on the caller's thread. It releases the GIL, so steps go on."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import re
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import llguidance
import llguidance.hf
from llguidance.gbnf_to_lark import any_to_lark

from tp_plugins.errors import RequestError
from tp_runtime.sampling_params import StructuredOutputsParams
from tp_runtime.tokenizer import Tokenizer

_CACHED_GRAMMARS = 64  # for each tokenizer and tenant
_CACHED_TENANTS = 64
# A matcher's copies share its lexer, and hold a lock while they use it. So requests take turns at this many matchers.
LEXERS = 8
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)  # its defaults bound the work of compiling and of each mask
_JSON_OPTIONS = {"whitespace_pattern": " "}  # they replace a schema's own, which could loosen the grammar
_NO_UNICODE_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}
_PLACE = re.compile(r"^at \d+\(\d+\): |\n +\d+ \|.*", re.DOTALL)  # in Lark text that the user did not write


@dataclass(frozen=True)
class Grammar:
    """A request's samples share it, and each advances its own copy of one of the matchers."""

    matchers: tuple[llguidance.LLMatcher, ...]
    mask_words: int  # of 32 bits
    eos_ids: frozenset[int]  # each ends a complete answer
    forget: Callable[[], None]  # empties the tenant's cache, since a lexer that has failed would fail later requests


class _Vocabulary:
    """llguidance's trie of a tokenizer's tokens, and the grammars that were compiled for it.

    Each tenant has a cache of its own, or a quick first token would tell it that another uses the same schema.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        inner = tokenizer.require("structured outputs")
        try:
            self.trie = trie = llguidance.hf.from_tokenizer(inner)
        except ValueError as error:
            raise RequestError(f"structured outputs cannot use this tokenizer: {error}") from None
        self.cache_of = functools.lru_cache(_CACHED_TENANTS)(
            lambda tenant: functools.lru_cache(_CACHED_GRAMMARS)(lambda grammar, salt: _Matchers(trie, grammar))
        )


class _Matchers:
    """Those of one grammar. Each is compiled when its turn first comes."""

    def __init__(self, trie: llguidance.LLTokenizer, grammar: str) -> None:
        self._compile = functools.cache(lambda lexer: _matcher(trie, grammar))
        self._turns = itertools.cycle(range(LEXERS))

    def take(self, count: int) -> tuple[llguidance.LLMatcher, ...]:
        return tuple(map(self._compile, list(itertools.islice(self._turns, min(count, LEXERS)))))


_vocabularies: weakref.WeakKeyDictionary[Tokenizer, _Vocabulary] = weakref.WeakKeyDictionary()
_building = threading.Lock()


def preload(tokenizer: Tokenizer) -> None:
    """Build the trie while the ranks start. That holds the GIL for up to a second, which would later stall streams."""

    def build() -> None:
        with contextlib.suppress(RequestError):  # the first request with a grammar gets it
            _vocabulary(tokenizer)

    threading.Thread(target=build, name="tp-runtime vocabulary").start()


def compile_grammar(
    params: StructuredOutputsParams, tokenizer: Tokenizer, eos_ids: frozenset[int], samples: int,
    tenant: str | None = None, cache_salt: str | None = None,
) -> Grammar:  # fmt: skip
    vocabulary = _vocabulary(tokenizer)
    cache, trie = vocabulary.cache_of(tenant), vocabulary.trie
    matchers = cache(f"start: {lark_expression(params)}", cache_salt).take(samples)
    return Grammar(matchers, -(-trie.vocab_size // 32), eos_ids | {trie.eos_token}, cache.cache_clear)


def lark_expression(params: StructuredOutputsParams) -> str:
    """The body of a Lark rule. JSON gets at most one space between its tokens, so that no answer runs away."""
    kind, text = params._constraint
    if kind == "json":
        return f"%json {json.dumps(_enforceable(text), ensure_ascii=False)}"
    if kind == "regex":
        return f"/{llguidance.regex_to_lark(text, use_ascii='d')}/"
    if kind == "choice":
        return " | ".join(json.dumps(choice, ensure_ascii=False) for choice in json.loads(text))
    try:
        return f"%lark {{\n{any_to_lark(text)}\n}}"
    except Exception as error:  # its GBNF parser raises plain exceptions
        raise RequestError(f"the grammar is neither Lark, with a rule `start`, nor GBNF: {error}") from None


def _enforceable(text: str) -> dict[str, Any]:
    """A schema with llguidance's options. It compares keys as they are written, which leaves two ways past a schema."""
    options = dict(_JSON_OPTIONS)

    def check(schema: dict[str, Any]) -> dict[str, Any]:
        if isinstance(count := schema.get("minProperties"), int) and count > 1:  # a key written twice counts as two
            raise RequestError("the schema cannot be enforced: minProperties is above 1; list the keys under required")
        if schema.keys() & {"properties", "patternProperties"} and schema.get("additionalProperties") is not False:
            options.update(_NO_UNICODE_ESCAPES)  # or a listed key, spelled with them, could have any value
        return schema

    return json.loads(text, object_hook=check) | {"x-guidance": options}


def _vocabulary(tokenizer: Tokenizer) -> _Vocabulary:
    if tokenizer not in _vocabularies:
        with _building:
            if tokenizer not in _vocabularies:
                _vocabularies[tokenizer] = _Vocabulary(tokenizer)
    return _vocabularies[tokenizer]


def _matcher(trie: llguidance.LLTokenizer, grammar: str) -> llguidance.LLMatcher:
    matcher = llguidance.LLMatcher(trie, grammar, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()  # finds a grammar that is too complex, and leaves the lexer's first states in each copy
    if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
        raise RequestError(f"the schema or grammar cannot be enforced: {_PLACE.sub('', problem)[:500]}")
    return matcher
