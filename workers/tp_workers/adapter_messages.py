"""The commands that move adapters, and their replies."""

from __future__ import annotations

import msgspec

from tp_workers.message import Message
from tp_workers.sources import Source


class ModuleSources(msgspec.Struct, frozen=True, omit_defaults=True):
    """What an adapter holds for one module, whole. Each rank cuts it by its site."""

    a: Source
    b: Source
    scale: float
    magnitude: Source | None = None


class Stage(Message, frozen=True):
    """Bring an adapter to the device while steps go on. The reply is `Staged`."""

    version: int
    modules: dict[int, ModuleSources]


class Commit(Message, frozen=True):
    """Point a slot at an adapter that every rank has staged."""

    version: int
    slot: int


class Drop(Message, frozen=True):
    """Forget an adapter, staged or committed."""

    version: int


class Staged(Message, frozen=True):
    version: int
    error: str = ""


AdapterCommand = Stage | Commit | Drop
AdapterReply = Staged
