"""Log-probabilities in OpenAI's two layouts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tp_runtime.outputs import Completion
from tp_runtime.tokenizer import Tokenizer, Utf8Decoder

_FLOOR = -9999.0  # JSON has no infinity


def chat_logprobs(tokenizer: Tokenizer, part: Completion) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        name = _name(tokenizer, token)
        data = tokenizer.token_bytes(token) or name.encode()
        return {"token": name, "logprob": max(_FLOOR, logprob), "bytes": list(data)}

    content = [
        entry(token, logprob) | {"top_logprobs": [entry(*other) for other in top.items()]}
        for token, logprob, top in _rows(part.token_ids, part.logprobs, part.top_logprobs)
    ]
    return {"content": content, "refusal": None}


class CompletionLogprobs:
    """For the parts of one choice, in order, since offsets count characters from the start of its text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._decoder, self._offset = tokenizer, Utf8Decoder(), 0

    def __call__(self, part: Completion, echoed: str | None) -> dict[str, Any]:
        table: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        if echoed is not None:
            first, *others = part.prompt_token_ids
            self._add(table, [(first, None, {}), *_rows(others, part.prompt_logprobs or [], part.prompt_top_logprobs)])
            added = max(self._offset - len(echoed), 0)  # some tokenizers put a space before the text
            table["text_offset"] = [max(offset - added, 0) for offset in table["text_offset"]]
            self._decoder, self._offset = Utf8Decoder(), len(echoed)
        self._add(table, _rows(part.token_ids, part.logprobs, part.top_logprobs))
        return table

    def _add(self, table: dict[str, list[Any]], rows: Sequence[tuple[int, float | None, dict[int, float]]]) -> None:
        for token, logprob, top in rows:
            named: dict[str, float] | None = None
            if logprob is not None:
                logprob, named = max(_FLOOR, logprob), {}
                for other, value in (top | {token: logprob}).items():
                    named.setdefault(_name(self._tokenizer, other), max(_FLOOR, value))
            table["tokens"].append(_name(self._tokenizer, token))
            table["token_logprobs"].append(logprob)
            table["top_logprobs"].append(named)
            table["text_offset"].append(self._offset)
            self._offset += len(self._decoder.decode(self._tokenizer.token_bytes(token)))


def _rows(
    ids: list[int], logprobs: list[float], tops: list[dict[int, float]] | None
) -> list[tuple[int, float, dict[int, float]]]:
    return list(zip(ids, logprobs, tops or [{}] * len(ids), strict=True))


def _name(tokenizer: Tokenizer, token: int) -> str:
    data = tokenizer.token_bytes(token)
    try:
        return data.decode() or tokenizer.decode([token], special=True)
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
