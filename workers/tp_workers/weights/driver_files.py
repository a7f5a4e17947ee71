"""The driver's files, as seen from a rank that may share no file system with it."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable

import msgspec

from tp_plugins.errors import ModelError
from tp_workers.weights.sources import Files

_BLOCK = 4 << 20  # small reads share a block, since an adapter has hundreds of tensors and each request takes 2 ms
_LARGEST_READ = 32 << 20
_DIGEST = re.compile("[0-9a-f]{64}")

Reply = bytes | memoryview


class FileRequest(msgspec.Struct, frozen=True):
    """Asks for up to `count` bytes of a file or, with no count, for its fingerprint."""

    path: str
    offset: int = 0
    count: int | None = None


def answer(request: FileRequest) -> bytes:
    """Runs in the driver. The answer is empty if the file cannot be read."""
    try:
        if request.count is None:
            # The hub's cache names each file for its SHA-256, so separate downloads are known to be the same.
            status, name = os.stat(request.path), os.path.basename(os.path.realpath(request.path))
            return f"{status.st_size} {name if _DIGEST.fullmatch(name) else status.st_mtime_ns}".encode()
        with open(request.path, "rb") as file:
            file.seek(request.offset)
            return file.read(request.count)
    except OSError:
        return b""


class DriverFiles(Files):
    """Reads a file here if it is the one that the driver has, and otherwise fetches just the ranges that are wanted."""

    def __init__(self, send: Callable[[FileRequest], Reply]) -> None:
        self._send = send
        self._is_here = functools.lru_cache(4096)(self._compare)
        self._block = functools.lru_cache(4)(lambda path, index: bytes(send(FileRequest(path, index * _BLOCK, _BLOCK))))

    def read_into(self, path: str, offset: int, target: memoryview) -> None:
        if self._is_here(path):
            return super().read_into(path, offset, target)
        while len(target):
            if len(target) >= _BLOCK:
                data = memoryview(self._send(FileRequest(path, offset, min(len(target), _LARGEST_READ))))
            else:
                data = memoryview(self._block(path, offset // _BLOCK))[offset % _BLOCK :][: len(target)]
            if not len(data):
                raise ModelError(f"the driver cannot read {path} at byte {offset}: it is missing or cut short")
            target[: len(data)] = data
            target, offset = target[len(data) :], offset + len(data)

    def _compare(self, path: str) -> bool:
        here = answer(FileRequest(path))
        return bool(here) and os.access(path, os.R_OK) and here == self._send(FileRequest(path))
