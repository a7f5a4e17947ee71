"""The commands that move adapters, and their replies."""

from __future__ import annotations

import zlib
from typing import Literal

import msgspec

from tp_workers.protocol import Message

# A `gain` is a DoRA `magnitude` that is already divided by its norm. `bias` and `weight` replace the model's own.
Role = Literal["a", "b", "magnitude", "gain", "bias", "lora_bias", "weight", "token_rows"]
ABSENT = -1


class Stored(msgspec.Struct, frozen=True, array_like=True):
    """A row-major tensor at a byte offset in an adapter's file, or a tensor of that shape for each of some experts."""

    offset: int
    shape: tuple[int, ...]
    dtype: str
    experts: tuple[int, ...] = ()  # the bytes from `offset` to each, or ABSENT
    strides: tuple[int, int] | None = None  # in elements, if they are not row-major


class ModuleSources(msgspec.Struct, frozen=True, array_like=True):
    """What an adapter holds for one module, whole. Each rank cuts it by its target."""

    tensors: dict[Role, Stored]
    scale: float = 1.0
    token_ids: tuple[int, ...] = ()  # whose rows `token_rows` replace


class Contents(msgspec.Struct, frozen=True):
    """Where everything lies in an adapter's file. Adapters of one shape have equal contents, and share them."""

    modules: dict[int, ModuleSources]
    vocabulary: int

    def encode(self) -> bytes:
        return zlib.compress(msgspec.msgpack.encode(self), 1)

    @classmethod
    def decode(cls, data: bytes) -> Contents:
        return msgspec.msgpack.decode(zlib.decompress(data), type=cls)


class Stage(Message, frozen=True):
    """Bring an adapter to the device while steps go on: from host memory if it is kept there. The reply is `Staged`."""

    version: int
    path: str
    contents: bytes
    first_block: int  # of the pool


class Commit(Message, frozen=True):
    """Point a slot at an adapter that every rank has staged."""

    version: int
    adapter_slot: int


class Drop(Message, frozen=True):
    """Take an adapter, staged or committed, off the device."""

    version: int
    keep: bool = False  # in host memory


class Forget(Message, frozen=True):
    """Take an adapter out of host memory."""

    version: int


class Staged(Message, frozen=True):
    version: int
    error: str = ""


AdapterCommand = Stage | Commit | Drop | Forget
AdapterReply = Staged
