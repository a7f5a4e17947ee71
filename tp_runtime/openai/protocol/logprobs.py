"""Log-probabilities in OpenAI's two layouts, and vLLM's for a prompt."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from tp_runtime.frontend.detokenizer import IncrementalDetokenizer
from tp_runtime.outputs import Completion
from tp_runtime.tokenizer import Tokenizer, Utf8Decoder

_FLOOR = -9999.0  # JSON has no infinity


def chat_logprobs(tokenizer: Tokenizer, output: Completion, as_ids: bool = False) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        data = list(_spelling(tokenizer, token))
        return {"token": _name(tokenizer, token, as_ids), "logprob": max(_FLOOR, logprob), "bytes": data}

    content = [
        entry(token, logprob) | {"top_logprobs": [entry(*other) for other in top.items()]}
        for token, logprob, top in _rows(output.token_ids, output.logprobs, output.top_logprobs)
    ]
    return {"content": content, "refusal": None}


def prompt_logprobs(tokenizer: Tokenizer, output: Completion, count: int) -> list[dict[int, Any] | None]:
    """The `count` likeliest tokens at each position, and the prompt's own.

    The rank of a token that is not among the likeliest is unknown, and is given as the next after theirs.
    """
    positions: list[dict[int, Any] | None] = [None]
    for own, value, top in _rows(output.prompt_token_ids[1:], output.prompt_logprobs or [], output.prompt_top_logprobs):
        positions.append({
            token: {"logprob": max(_FLOOR, logprob), "rank": rank, "decoded_token": _name(tokenizer, token, False)}
            for rank, (token, logprob) in enumerate((top | {own: value}).items(), 1)
            if rank <= count or token == own
        })  # fmt: skip
    return positions


class CompletionLogprobs:
    """For the outputs of one choice, in order, since offsets count characters from the start of its text.

    An echoed prompt spells its special tokens. Where generated text omits them, they have no width.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special_tokens: bool = True, as_ids: bool = False
    ) -> None:
        self._detokenizer = IncrementalDetokenizer(tokenizer, prompt, (), None if skip_special_tokens else bool)
        self._tokenizer, self._as_ids, self._offset = tokenizer, as_ids, 0

    def __call__(self, output: Completion, echoed: str | None, was_text: bool) -> dict[str, Any]:
        """`was_text` says that the prompt's ids were encoded from `echoed`, and not the other way round."""
        rows: list[tuple[int, float | None, dict[int, float]]] = []
        offsets: list[int] = []
        if echoed is not None:
            first, *others = prompt = output.prompt_token_ids
            rows += [(first, None, {}), *_rows(others, output.prompt_logprobs or [], output.prompt_top_logprobs)]
            offsets += (was_text and self._tokenizer.offsets(echoed)) or self._spelled_offsets(prompt, len(echoed))
            self._offset = len(echoed)
        rows += _rows(output.token_ids, output.logprobs, output.top_logprobs)
        for token in output.token_ids:
            offsets.append(self._offset)
            self._offset += len(self._detokenizer.push([token], last=False))
        return {
            "tokens": [_name(self._tokenizer, token, self._as_ids) for token, _, _ in rows],
            "token_logprobs": [None if logprob is None else max(_FLOOR, logprob) for _, logprob, _ in rows],
            "top_logprobs": [
                None if value is None else self._named(top | {token: value}) for token, value, top in rows
            ],
            "text_offset": offsets,
        }

    def _spelled_offsets(self, ids: Sequence[int], length: int) -> list[int]:
        decoder = Utf8Decoder()
        widths = (len(decoder.decode(_spelling(self._tokenizer, token))) for token in ids)
        *starts, end = itertools.accumulate(widths, initial=0)
        added = max(end - length, 0)  # some tokenizers put a space before the text
        return [max(start - added, 0) for start in starts]

    def _named(self, logprobs: dict[int, float]) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, logprob in logprobs.items():
            named.setdefault(_name(self._tokenizer, token, self._as_ids), max(_FLOOR, logprob))
        return named


def _rows(
    ids: list[int], logprobs: list[float], tops: list[dict[int, float]] | None
) -> list[tuple[int, float, dict[int, float]]]:
    return list(zip(ids, logprobs, tops or [{}] * len(ids), strict=True))


def _spelling(tokenizer: Tokenizer, token: int) -> bytes:
    return tokenizer.token_bytes(token) or tokenizer.special_spelling(token).encode()


def _name(tokenizer: Tokenizer, token: int, as_ids: bool) -> str:
    if as_ids:
        return f"token_id:{token}"
    data = _spelling(tokenizer, token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
