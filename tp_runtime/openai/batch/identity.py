"""Digests of the model and its adapters. They follow the contents, so files may move between two runs."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from tp_plugins.errors import AdapterError, ModelError
from tp_runtime.adapters.folders import AdapterDir
from tp_runtime.checkpoints.files import find_folder
from tp_runtime.loader.engine_folder import open_model
from tp_runtime.options import Options

_TEXT_FILES = ("tokenizer*.json", "chat_template.jinja")
_MODEL_FILES = ("config.json", "generation_config.json", *_TEXT_FILES)
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.*", "model.lora_*.npy", *_TEXT_FILES)
_SAMPLES, _SAMPLE_BYTES = 1024, 4096


class Identity:
    def __init__(self, model: str, options: Options, adapters: Mapping[str, str]) -> None:
        checkpoint, _ = open_model(model, options)
        weights = {Path(one.path) for one in (checkpoint.tensors or {}).values() if hasattr(one, "path")}
        numerics = f"{options.dtype} {options.quantization} {options.kv_cache_dtype}"
        try:
            self.model = _digest(weights | _matching(checkpoint.folder, _MODEL_FILES), numerics)
        except OSError as error:
            raise ModelError(f"cannot read the model in {checkpoint.folder}: {error}") from error
        self._given, self._adapter_dir = adapters, AdapterDir(options.adapter_dir)
        self._adapters: dict[str, str] = {}

    def adapter(self, name: str) -> str | None:
        """None if no adapter has this name."""
        if name not in self._adapters:
            given = self._given.get(name)
            folder = find_folder(given, _ADAPTER_FILES, AdapterError) if given else self._adapter_dir.find(name)
            if folder is None:
                return None
            try:
                self._adapters[name] = _digest(_matching(folder, _ADAPTER_FILES))
            except OSError as error:
                raise AdapterError(f"cannot read the adapter in {folder}: {error}") from error
        return self._adapters[name]


def _matching(folder: Path, patterns: Iterable[str]) -> set[Path]:
    return {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}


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
