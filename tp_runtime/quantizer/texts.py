"""The user's text, as windows of tokens to calibrate on and to evaluate on."""

from __future__ import annotations

import json
from pathlib import Path

from tp_plugins.errors import ConfigError
from tp_runtime.tokenizer import Tokenizer

WINDOW = 1024
_MAX_BYTES = 256 << 20
_FEWEST_TOKENS = 32
_MOST_CHARACTERS_A_TOKEN = 16  # on average; the rest of a long text is not tokenised


def read_text(path: Path) -> str:
    """In UTF-8, UTF-16 or UTF-32, with any line ends."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise ConfigError(f"{path} is larger than {_MAX_BYTES >> 20} MiB; a few hundred pages are enough")
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text: byte {error.start} is invalid") from None
    return text.replace("\r\n", "\n").replace("\r", "\n").strip()


def hold_out(text: str) -> tuple[str, str]:
    """The first nine tenths, and the last."""
    cut = len(text) * 9 // 10
    return text[:cut], text[cut:]


def windows(text: str, what: str, tokenizer: Tokenizer, tokens: int, positions: int) -> list[list[int]]:
    """The text's first `tokens`, in windows that each begin as the tokenizer begins a prompt."""
    inner = tokenizer.require("calibration")
    ids = tokenizer.encode(text[: tokens * _MOST_CHARACTERS_A_TOKEN], special=False)[:tokens]
    if len(ids) < _FEWEST_TOKENS:
        raise ConfigError(f"{what} has {len(ids)} tokens, and at least {_FEWEST_TOKENS} are needed")
    opening = [token for token in tokenizer.encode("")[:1] if token == inner.bos_token_id]
    size = min(WINDOW, positions) - len(opening)
    return [opening + ids[start : start + size] for start in range(0, len(ids) - 1, size)]
