"""Finding an adapter's folder: by a path, by a hub id, or by a name in `adapter_dir`."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from tp_plugins.errors import AdapterError, ConfigError
from tp_runtime.adapters import npy
from tp_runtime.adapters.snapshot import ADAPTER_FILES, NESTED_FILES
from tp_runtime.checkpoints.files import find_folder

CONFIG = "adapter_config.json"
_BUT_WEIGHTS = [pattern for pattern in ADAPTER_FILES if pattern != "adapter_model.*"]


def find_adapter(source: str | os.PathLike[str], revision: str | None = None) -> Path:
    """A local folder, or a hub repository, downloaded. Pickled weights are fetched only if there are no others."""
    for weights in ("adapter_model.safetensors", "adapter_model.bin"):
        folder = find_folder(source, [*_BUT_WEIGHTS, weights], AdapterError, revision, commit_of=CONFIG)
        if (folder / weights).exists():
            break
    return folder


class AdapterDir:
    """Serves each subfolder by its name. Nothing outside is read, by way of a name or a link."""

    def __init__(self, path: str | None) -> None:
        self._root = None if path is None else Path(path).expanduser().resolve()
        if self._root and not self._root.is_dir():
            raise ConfigError(f"adapter_dir={path!r} is not a folder")

    def names(self) -> list[str]:
        if self._root:
            with contextlib.suppress(OSError):
                return [name for name in sorted(os.listdir(self._root)) if self.find(name)]
        return []

    def find(self, name: str) -> Path | None:
        if not self._root or not name.isprintable() or name[:1] in ("", ".") or "/" in name or "\\" in name:
            return None
        folder = self._root / name
        if not any(os.path.isfile(folder / file) for file in (CONFIG, npy.CONFIG)):
            return None
        return folder if self._inside(folder) else None

    def check_links(self, folder: Path) -> None:
        try:
            with os.scandir(folder) as entries:
                outside = [entry.name for entry in entries if entry.is_symlink() and not self._inside(Path(entry.path))]
        except OSError as error:
            raise AdapterError(f"cannot list its folder: {error.strerror}") from error
        outside += [name for name in NESTED_FILES if not self._inside(folder / name)]
        if outside:
            raise AdapterError(f"{outside[0]} is a link that leads out of adapter_dir")

    def _inside(self, path: Path) -> bool:
        return self._root is not None and Path(os.path.realpath(path)).is_relative_to(self._root)
