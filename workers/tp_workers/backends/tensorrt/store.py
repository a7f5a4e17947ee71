"""Keeps what TensorRT has built on disk, for the next start."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
import time
from pathlib import Path

_DIGEST_BYTES = 32
MAX_BYTES = 4 << 30
_ABANDONED = 3600  # seconds after which a partial file's writer has surely died


class Store:
    """Entries are named by what they were built from, so a stale one is never found. The least recently used go.

    Each appears by one rename, behind its checksum. Ranks that start together may both build an entry, but none waits
    for a lock, and what a crash or a full disk leaves reads as absent.
    """

    def __init__(self, folder: Path | None = None, max_bytes: int = MAX_BYTES) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._folder, self._max_bytes = folder or Path(home, "tp-runtime", "tensorrt"), max_bytes

    def get(self, name: str) -> bytes | None:
        try:
            entry = (self._folder / name).read_bytes()
        except OSError:
            return None
        with contextlib.suppress(OSError):
            os.utime(self._folder / name)
        digest, data = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
        return data if hashlib.sha256(data).digest() == digest else None

    def put(self, name: str, data: bytes) -> None:
        """Does nothing where the folder cannot be written: the next start then builds again."""
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._folder, suffix=".partial", delete=False) as file:
                file.write(hashlib.sha256(data).digest() + data)
            os.replace(file.name, self._folder / name)
            self._trim()

    def _trim(self) -> None:
        entries = []
        for path in self._folder.iterdir():
            with contextlib.suppress(FileNotFoundError):  # another rank has renamed or removed it
                entries.append((path.stat(), path))
        total = 0
        for status, path in sorted(entries, key=lambda entry: entry[0].st_mtime_ns, reverse=True):
            if path.suffix == ".partial":
                expired = time.time() - status.st_mtime > _ABANDONED
            else:
                expired = (total := total + status.st_size) > self._max_bytes
            if expired:
                path.unlink(missing_ok=True)
