"""Which files an adapter was read from. Batch outputs record their digests, so what goes into one must not change."""

from __future__ import annotations

import fnmatch
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tp_plugins.errors import AdapterError
from tp_runtime.tokenizer.files import OTHER_TEMPLATE_FILES, TOKENIZER_FILES

MAIN_TOKENIZER_FILES = ("tokenizer*.json", "chat_template.jinja")
_MAIN_FILES = ("adapter_config.json", "adapter_model.*", "model.lora_*.npy", *MAIN_TOKENIZER_FILES)
_OTHER_FILES = (*TOKENIZER_FILES, "generation_config.json")
ADAPTER_FILES = (*_MAIN_FILES, *_OTHER_FILES, *OTHER_TEMPLATE_FILES)
NESTED_FILES = tuple(name for name in ADAPTER_FILES if "/" in name)
_SAMPLES, _SAMPLE_BYTES = 1024, 4096


class Digests(NamedTuple):
    main: str  # of the configuration, the weights and `MAIN_TOKENIZER_FILES`
    other: str  # of the other tokenizer files, which older batch outputs do not record
    templates: str  # of `OTHER_TEMPLATE_FILES`, likewise

    @classmethod
    def of(cls, folder: Path, main: set[Path], extra: str = "") -> Digests:
        other, templates = matching(folder, _OTHER_FILES) - main, matching(folder, OTHER_TEMPLATE_FILES)
        return cls(_digest(main, extra), _digest(other), _digest(templates))


class Snapshot:
    """The state of an adapter's folder, taken before it is read."""

    __slots__ = ("_digests", "_folder", "_state")

    def __init__(self, folder: Path) -> None:
        self._folder, self._state = str(folder), _state(folder)
        self._digests: Digests | None = None

    def check_unchanged(self) -> None:
        if _state(Path(self._folder)) != self._state:
            raise AdapterError("its files changed while they were being read")

    def digests(self) -> Digests:
        """Of the files as they were. After the first call, they may change or go."""
        if self._digests is None:
            folder = Path(self._folder)
            try:
                digests = Digests.of(folder, matching(folder, _MAIN_FILES))
            except OSError as error:
                raise AdapterError(f"cannot read {error.filename or folder}: {error.strerror}") from error
            self.check_unchanged()
            self._digests = digests
        return self._digests


def matching(folder: Path, patterns: Iterable[str]) -> set[Path]:
    """A file in a subfolder is named in full."""
    names = os.listdir(folder)
    found = (name for pattern in patterns for name in ([pattern] if "/" in pattern else fnmatch.filter(names, pattern)))
    return {folder / name for name in found if (folder / name).is_file()}


def _state(folder: Path) -> int | None:
    try:
        stats = {path.name: path.stat() for path in matching(folder, ADAPTER_FILES)}
    except OSError:
        return None
    return hash(frozenset((name, stat.st_ino, stat.st_size, stat.st_ctime_ns) for name, stat in stats.items()))


def _digest(paths: Iterable[Path], extra: str = "") -> str:
    """A file of up to 4 MiB counts whole, and a larger one by its size and evenly spaced samples."""
    digest = hashlib.sha256(extra.encode())
    for path in sorted(paths):
        size = path.stat().st_size
        digest.update(b"%b %d\n" % (os.fsencode(path.name), size))
        with path.open("rb", buffering=0) as file:
            for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
    return digest.hexdigest()[:16]
