"""Refuses a text that is too long for the context, for about the cost of tokenising one that fits."""

from __future__ import annotations

from tp_plugins.errors import RequestError
from tp_runtime.tokenizer import Tokenizer

_MAX_TOKEN_CHARACTERS = 256  # longer than any vocabulary's longest token
_PIECE = 16384  # characters
_BYTES_PER_TOKEN = 4  # as in English, so that few prompts which fit are tokenised twice


def check_length(tokenizer: Tokenizer, text: str, max_model_len: int) -> None:
    """A long text is counted piece by piece, until it is surely too long. One that passes may still not fit."""
    if len(text) > _MAX_TOKEN_CHARACTERS * max_model_len or _overflows(tokenizer, text, max_model_len):
        raise RequestError(f"the prompt has {len(text)} characters, more than fit in max_model_len={max_model_len}")


def _overflows(tokenizer: Tokenizer, text: str, limit: int) -> bool:
    if len(text) <= _PIECE or len(text.encode(errors="replace")) <= _BYTES_PER_TOKEN * limit:
        return False
    count = 0
    for start in range(0, len(text), _PIECE):
        piece = text[start : start + _PIECE].encode(errors="replace").decode()  # `encode` says where it is not Unicode
        count += len(tokenizer.encode(piece, special=False))
        if count > limit + limit // 4 + _MAX_TOKEN_CHARACTERS:  # a cut may split a token into several
            return True
    return False
