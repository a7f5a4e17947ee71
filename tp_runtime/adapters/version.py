"""One load of an adapter."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tp_runtime.adapters.snapshot import Snapshot
from tp_runtime.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Description:
    """What an adapter's metadata says. Adapters of one shape share one, so thousands cost little."""

    contents: bytes  # an encoded `Contents`
    kind: Literal["lora", "dora"]
    rank: int
    modules: tuple[str, ...]
    size: int  # bytes on the rank that holds the most
    vocabulary: int
    unused: tuple[str, ...] = ()  # the parts of its model that it changes, and that do not run here


def fingerprint(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True)
class File:
    """A path that no other version has had, and that is removed with this object.

    It is a private copy, or a link to the user's file. That may change, so a link has a `fingerprint`.
    """

    path: str
    size: int
    fingerprint: tuple[int, ...] | None = None

    def intact(self) -> bool:
        return self.fingerprint is None or self.fingerprint == fingerprint(Path(self.path))


@dataclass(slots=True, eq=False, weakref_slot=True)
class AdapterVersion:
    """Its weights never change, and no other version has its number. It has a `copy`, an `origin` or both."""

    number: int
    name: str
    description: Description
    copy: File | None
    origin: File | None
    snapshot: Snapshot | None = None  # None for tensors from memory
    chat_template: str | None = None  # None leaves the model's
    tool_template: str | None = None  # for chats with tools, if it has a second template
    tokenizer: Tokenizer | None = (
        None  # None leaves the model's; adapters share it, so its own `chat_template` may be another's
    )
    eos_ids: tuple[int, ...] = ()  # beside the model's
    ordinal: int = 0  # among the versions that have had its name, from 1; users know it as the version
    from_adapter_dir: bool = False
    pinned: bool = False
    retired: bool = False  # its name is gone, or means another version
    failed: bool = False  # on the ranks

    @property
    def file(self) -> File:
        file = self.copy or self.origin
        assert file is not None
        return file
