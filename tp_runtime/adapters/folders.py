"""`adapter_dir`, and what an adapter's folder holds beside its weights."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import weakref
from pathlib import Path

from tp_plugins.errors import AdapterError, ConfigError, ModelError
from tp_runtime.adapters import npy
from tp_runtime.checkpoints.files import read_json
from tp_runtime.tokenizer import Tokenizer

CONFIG = "adapter_config.json"
_MAX_TEMPLATE_BYTES = 1 << 20
_MAX_TOKENIZER_BYTES = 100 << 20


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
        if outside:
            raise AdapterError(f"{outside[0]} is a link that leads out of adapter_dir")

    def _inside(self, path: Path) -> bool:
        return self._root is not None and Path(os.path.realpath(path)).is_relative_to(self._root)


def read_chat_template(folder: Path) -> str | None:
    """Equal templates share one string."""
    file, settings = folder / "chat_template.jinja", folder / "tokenizer_config.json"
    template = None
    if file.is_file():
        try:
            template = _read(file, _MAX_TEMPLATE_BYTES).decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeDecodeError as error:
            raise AdapterError(f"{file.name} is not UTF-8: {error}") from None
    elif settings.is_file():
        template = read_json(settings, AdapterError).get("chat_template")
        if isinstance(template, list):
            named = (one.get("template") for one in template if isinstance(one, dict) and one.get("name") == "default")
            template = next(named, None)
    return sys.intern(template) if isinstance(template, str) and template.strip() else None


class Tokenizers:
    """The tokenizers that adapters were saved with. Equal files share one."""

    def __init__(self) -> None:
        self._loaded: weakref.WeakValueDictionary[bytes, Tokenizer] = weakref.WeakValueDictionary()

    def read(self, folder: Path) -> Tokenizer | None:
        if not (folder / "tokenizer.json").is_file():
            return None
        digest = hashlib.blake2b()
        for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"):
            digest.update(_read(folder / name, _MAX_TOKENIZER_BYTES) if (folder / name).is_file() else b"\0")
        try:
            return self._loaded.get(digest.digest()) or self._loaded.setdefault(digest.digest(), Tokenizer(folder))
        except ModelError as error:
            raise AdapterError(str(error)) from error


def _read(path: Path, limit: int) -> bytes:
    try:
        if path.stat().st_size > limit:
            raise AdapterError(f"{path.name} is larger than {limit >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise AdapterError(f"cannot read {path.name}: {error.strerror}") from error
