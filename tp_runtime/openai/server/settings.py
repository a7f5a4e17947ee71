"""The server's own options."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tp_plugins.errors import ConfigError

KEY_VARIABLE = "TP_RUNTIME_API_KEY"
MAX_QUEUE = 4096
DRAIN_TIMEOUT = 300


def api_key_from(flag: str | None) -> str | None:
    """An empty key is refused, because a secret that failed to load must not open the server to all."""
    key = os.environ.get(KEY_VARIABLE) if flag is None else flag
    if key is not None and not re.fullmatch(r"[!-~]+", key := key.strip()):
        raise ConfigError("the API key must be one or more visible ASCII characters, with no spaces")
    return key


@dataclass(frozen=True, kw_only=True)
class Settings:
    base_names: Sequence[str]
    api_key: str | None = field(default=None, repr=False)
    tenants: Path | None = None
    split_reasoning: bool = False
    trainer_routes: bool = False
    max_queue: int = MAX_QUEUE
    drain_timeout: int = DRAIN_TIMEOUT
    loadable: Path | None = None  # the folder from which clients may load adapters; None turns those routes off
