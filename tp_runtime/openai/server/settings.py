"""The server's own options."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

MAX_QUEUE = 4096
DRAIN_TIMEOUT = 300


@dataclass(frozen=True, kw_only=True)
class Settings:
    base_names: Sequence[str]
    api_key: str | None = field(default=None, repr=False)
    tenants: Path | None = None
    split_reasoning: bool = False
    max_queue: int = MAX_QUEUE
    drain_timeout: int = DRAIN_TIMEOUT
    loadable: Path | None = None  # the folder from which clients may load adapters; None turns those routes off
