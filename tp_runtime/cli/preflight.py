"""What a command can check before the ranks start, which may take minutes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest import mock

from msgspec.structs import replace

from tp_plugins.errors import ConfigError, RequestError, UnknownAdapterError
from tp_runtime.adapters.disk import Disk
from tp_runtime.adapters.folders import AdapterDir, find_adapter
from tp_runtime.adapters.reader import Reader, naming
from tp_runtime.adapters.tokenizers import AdapterTokenizers
from tp_runtime.adapters.version import AdapterVersion
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.executor.launchers import with_mpi_size
from tp_runtime.frontend.adapter_registry import check_name
from tp_runtime.loader.engine_folder import open_model, options_for
from tp_runtime.loader.executor_config import context_length, make_executor_config
from tp_runtime.logger import log
from tp_runtime.tokenizer import Tokenizer
from tp_workers.processes import Janitor

_UNLIMITED = 1 << 60  # bytes; what an adapter takes depends on the device, which is not known yet


class Preflight:
    """Making one checks the options, then that the adapters exist, and only then opens the model to see if they fit."""

    def __init__(self, model: str, given: dict[str, Any], adapters: Mapping[str, str], use: str | None) -> None:
        self._model, self._options = model, with_mpi_size(options_for(model, None, given))
        folders = _find_adapters(adapters, AdapterDir(self._options.adapter_dir), use)
        self._adapter: AdapterVersion | None = None
        if not folders:
            return
        config = make_executor_config(self._checkpoint, replace(self._options, adapter_gpu_bytes=_UNLIMITED), "cpu")
        tokenizers = AdapterTokenizers(self._tokenizer)
        # The warnings come again when the adapters load.
        with contextlib.closing(Janitor()) as janitor, mock.patch.object(log, "disabled", True):
            disk = Disk(janitor.folder, _UNLIMITED, in_use=lambda version: True, forget=lambda version: None)
            reader = Reader(self._checkpoint, config, disk)
            for name, folder in folders.items():
                version = reader.from_folder(name, folder)
                with naming(name):
                    tokenizers.attach(version, folder)
                if name == use:
                    self._adapter = version

    def check_prompt(self, prompt: str, chat: bool) -> None:
        """For the adapter that `use` names, or else the base model."""
        tokenizer = (self._adapter and self._adapter.tokenizer) or self._tokenizer
        if chat and not ((self._adapter and self._adapter.chat_template) or self._tokenizer.chat_template):
            raise RequestError(f"{self._checkpoint.tokenizer_folder} has no chat template, which --chat needs")
        if not prompt and not chat:
            raise RequestError("--prompt is empty")
        if (count := len(tokenizer.encode(prompt))) >= (limit := context_length(self._checkpoint, self._options)):
            raise RequestError(f"--prompt has {count} tokens, which leaves no room within max_model_len={limit}")

    @functools.cached_property
    def _checkpoint(self) -> Checkpoint:
        return open_model(self._model, self._options)[0]

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._checkpoint.tokenizer_folder)


def _find_adapters(adapters: Mapping[str, str], adapter_dir: AdapterDir, use: str | None) -> dict[str, Path]:
    folders = {}
    for name, source in adapters.items():
        check_name(name)
        with naming(name):
            folders[name] = find_adapter(source)
        if (other := adapter_dir.find(name)) and not other.samefile(folders[name]):
            raise ConfigError(f"--adapter gives the name {name!r} to {source}, but --adapter-dir gives it to {other}")
    if use and use not in folders:
        if not (folder := adapter_dir.find(use)):
            raise UnknownAdapterError(f"--use names {use!r}, but neither --adapter nor --adapter-dir has that adapter")
        adapter_dir.check_links(folder)
        folders[use] = folder
    return folders
