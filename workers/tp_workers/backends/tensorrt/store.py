"""Keeps what TensorRT has built on disk, for the next start."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
import time
from pathlib import Path

_DIGEST_BYTES = 32
_ABANDONED = 3600  # seconds after which a partial file's writer has surely died


class Store:
    """Entries are named by what they were built from, so a stale one is never found.

    Each appears by one rename, behind its checksum. Ranks that start together may both build an entry, but none waits
    for a lock, and what a crash or a full disk leaves reads as absent.
    """

    def __init__(self, folder: Path | None = None) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._folder = folder or Path(home, "tp-runtime", "tensorrt")

    def get(self, name: str) -> bytes | None:
        try:
            entry = (self._folder / name).read_bytes()
        except OSError:
            return None
        digest, data = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
        return data if hashlib.sha256(data).digest() == digest else None

    def put(self, name: str, data: bytes) -> None:
        """Does nothing where the folder cannot be written: the next start then builds again."""
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._folder, suffix=".partial", delete=False) as file:
                file.write(hashlib.sha256(data).digest() + data)
            os.replace(file.name, self._folder / name)
            for partial in self._folder.glob("*.partial"):
                if time.time() - partial.stat().st_mtime > _ABANDONED:
                    partial.unlink()
