"""Writes a checkpoint a file at a time, in a folder that takes its name only when it is whole."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from tp_plugins.errors import ConfigError, ModelError
from tp_runtime.checkpoints.files import read_json
from tp_runtime.tokenizer.files import TOKENIZER_FILES

_FILE_BYTES = 2 << 30
_COPIED = (
    "generation_config.json", "*token*", *TOKENIZER_FILES, "chat_template.*", "*processor_config.json", "LICENSE*",
    "additional_chat_templates/*.jinja",
)  # fmt: skip


@contextlib.contextmanager
def new_folder(output: Path) -> Iterator[Path]:
    """A hidden folder beside `output`. It is renamed if the block ends well, and removed if not."""
    output = output.expanduser().resolve()
    partial = output.with_name(f".{output.name}.partial-{secrets.token_hex(4)}")
    try:
        if output.exists() and (not output.is_dir() or any(output.iterdir())):
            raise ConfigError(f"{output} already exists; give a new or empty folder")
        partial.mkdir(parents=True)
        yield partial
        for path in filter(Path.is_file, partial.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())
        partial.rename(output)
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"cannot write {output}: {getattr(error, 'strerror', None) or error}") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


class Writer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._waiting: dict[str, Tensor] = {}
        self._files: dict[str, str] = {}
        self._bytes = 0

    def add(self, name: str, tensor: Tensor) -> None:
        if sum(waiting.nbytes for waiting in self._waiting.values()) >= _FILE_BYTES:
            self._flush(self._next_file)
        self._waiting[name] = tensor.to("cpu", copy=True).contiguous()
        self._bytes += tensor.nbytes

    def finish(self, original: Path, settings: dict[str, Any]) -> None:
        """Write the last tensors, and copy the original's configuration and tokenizer."""
        config = read_json(original / "config.json", ModelError) | {"quantization_config": settings}
        config.pop("transformers_weights", None)  # it names the original's file
        (self._folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        for path in {path for pattern in _COPIED for path in original.glob(pattern) if path.is_file()}:
            copy = self._folder / path.relative_to(original)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
        several = bool(self._files)
        self._flush(self._next_file if several else "model.safetensors")
        if several:
            index = {"metadata": {"total_size": self._bytes}, "weight_map": self._files}
            (self._folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")

    @property
    def _next_file(self) -> str:
        return f"model-{len(set(self._files.values())) + 1:05}.safetensors"

    def _flush(self, file: str) -> None:
        save_file(self._waiting, self._folder / file, {"format": "pt"})
        (self._folder / file).chmod(self._folder.stat().st_mode & 0o666)  # safetensors ignores the umask
        self._files |= dict.fromkeys(self._waiting, file)
        self._waiting = {}
