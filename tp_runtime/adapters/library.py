"""Adapter names, and the unchanging version behind each."""

from __future__ import annotations

import itertools
import os
import shutil
import threading
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tp_plugins.errors import AdapterError, UnknownAdapterError
from tp_runtime.adapters.peft import read_modules
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.checkpoints.files import find_folder, read_header, read_json
from tp_runtime.options import Options
from tp_runtime.plan import Plan
from tp_workers.adapter_messages import ModuleSources

if TYPE_CHECKING:
    from tp_runtime.replicas import Replicas


@dataclass(frozen=True, eq=False)
class Version:
    """One load of an adapter. Its copy of the file lasts as long as anything refers to it."""

    number: int
    name: str
    modules: dict[int, ModuleSources]
    chat_template: str | None = None


class Library:
    """Safe to call from any thread."""

    def __init__(self, checkpoint: Checkpoint, plan: Plan, options: Options, replicas: Replicas, folder: Path) -> None:
        self._sites, self._max_rank, self._folder = plan.builds[0].shard.sites, options.max_lora_rank, folder
        self._versions: dict[str, Version] = {}
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()

    def load(self, name: str, source: str | os.PathLike[str], replace: bool) -> None:
        folder = find_folder(source, ["adapter_*"], AdapterError)
        config = read_json(folder / "adapter_config.json", AdapterError)
        read_header(folder / "adapter_model.safetensors", AdapterError)
        number = next(self._numbers)
        copy = Path(shutil.copyfile(folder / "adapter_model.safetensors", self._folder / f"{number}.safetensors"))
        try:
            modules = read_modules(folder, config, read_header(copy, AdapterError), self._sites, self._max_rank)
        except BaseException:
            copy.unlink()
            raise
        version = Version(number, name, modules)
        weakref.finalize(version, copy.unlink, missing_ok=True)
        with self._lock:
            if name in self._versions and not replace:
                raise AdapterError(f"an adapter named {name!r} is loaded already; pass replace=True to replace it")
            self._versions[name] = version

    def unload(self, name: str) -> None:
        with self._lock:
            del self._versions[self.get(name).name]

    def names(self) -> list[str]:
        return list(self._versions)

    def get(self, name: str) -> Version:
        if not isinstance(name, str) or (version := self._versions.get(name)) is None:
            raise UnknownAdapterError(f"unknown adapter {name!r:.80}; load it with load_adapter first")
        return version
