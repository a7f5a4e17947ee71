"""Digests of the model and its adapters. They follow the contents, so files may move between two runs."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from tp_plugins.errors import AdapterError, ModelError
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.checkpoints.files import find_folder
from tp_runtime.options import Options

_SETTINGS = ("config.json", "adapter_config.json", "tokenizer*", "chat_template.*")
_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.npy")
_SAMPLES, _SAMPLE_BYTES = 256, 4096


class Identity:
    def __init__(self, model: str, options: Options, adapters: Mapping[str, str]) -> None:
        dummy = options.load_format == "dummy"
        folder = Checkpoint.open(model, dummy=dummy).folder
        numerics = f"{options.dtype} {options.quantization} {options.kv_cache_dtype}"
        try:
            self.model = _digest(folder, _SETTINGS if dummy else _SETTINGS + _WEIGHTS, numerics)
        except OSError as error:
            raise ModelError(f"cannot read the model in {folder}: {error}") from error
        self._given, self._adapter_dir = adapters, options.adapter_dir
        self._adapters: dict[str, str] = {}

    def adapter(self, name: str) -> str | None:
        """None if no adapter has this name."""
        if name not in self._adapters:
            if name in self._given:
                folder = find_folder(self._given[name], ["adapter_*"], AdapterError)
            elif not self._adapter_dir or not os.path.isdir(folder := Path(self._adapter_dir, name).expanduser()):
                return None
            try:
                self._adapters[name] = _digest(folder, _SETTINGS + _WEIGHTS)
            except OSError as error:
                raise AdapterError(f"cannot read the adapter in {folder}: {error}") from error
        return self._adapters[name]


def _digest(folder: Path, patterns: Sequence[str], extra: str = "") -> str:
    """A file of up to 1 MiB counts whole, and a larger one by its size and evenly spaced samples."""
    digest = hashlib.sha256(extra.encode())
    for path in sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}):
        size = path.stat().st_size
        digest.update(b"%b %d\n" % (os.fsencode(path.name), size))
        with path.open("rb", buffering=0) as file:
            for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
    return digest.hexdigest()[:16]
