"""Digests of the model and its adapters. They follow the contents, so files may move between two runs."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path

from tp_plugins.errors import AdapterError, ConfigError, ModelError
from tp_runtime.adapters.folders import CONFIG, AdapterDir
from tp_runtime.adapters.reader import naming
from tp_runtime.adapters.snapshot import ADAPTER_FILES, MAIN_TOKENIZER_FILES, Digests, Snapshot, matching
from tp_runtime.adapters.version import AdapterVersion
from tp_runtime.checkpoints.files import find_folder
from tp_runtime.loader.engine_folder import open_model
from tp_runtime.options import Options

_MODEL_FILES = ("config.json", "generation_config.json")
_REPLY_OPTIONS = ("generation_config", "logprobs_mode", "tool_call_parser")  # they change rows, but not the model


class Identity:
    """In one output, a name stands for one adapter: the one that its rows came from, or else the first served."""

    def __init__(
        self, model: str, options: Options, adapters: Mapping[str, str], split_reasoning: bool = False
    ) -> None:
        self.split_reasoning, defaults = split_reasoning, Options()
        given = {name: value for name in _REPLY_OPTIONS if (value := getattr(options, name)) != getattr(defaults, name)}
        self.flags = [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
        self.flags += ["--split-reasoning"] if split_reasoning else []
        checkpoint, _ = open_model(model, options)
        weights = {Path(tensor.path) for tensor in (checkpoint.tensors or {}).values() if hasattr(tensor, "path")}
        numerics = f"{options.dtype} {options.quantization} {options.kv_cache_dtype}"
        if options.hf_overrides:
            numerics += " " + json.dumps(options.hf_overrides, sort_keys=True, default=str)
        try:
            files = matching(checkpoint.folder, _MODEL_FILES)
            files |= matching(checkpoint.tokenizer_folder, MAIN_TOKENIZER_FILES)
            self.model = Digests.of(checkpoint.tokenizer_folder, weights | files, numerics)
        except OSError as error:
            raise ModelError(f"cannot read the model in {checkpoint.folder}: {error}") from error
        self._given, self._adapter_dir = adapters, AdapterDir(options.adapter_dir)
        self._adapters: dict[str, Digests] = {}
        for source in adapters.values():  # from the hub, every file that counts, and not only those that loading needs
            with contextlib.suppress(AdapterError):  # loading will report it
                _download(source)

    def adapter(self, name: str) -> Digests | None:
        """None if no adapter has this name. One that has not been served is read from its folder."""
        if name not in self._adapters:
            with naming(name):
                given = self._given.get(name)
                folder = _download(given) if given else self._adapter_dir.find(name)
                if folder is None:
                    return None
                self._adapters[name] = Snapshot(folder).digests()
        return self._adapters[name]

    def check_served(self, version: AdapterVersion) -> None:
        """Before a line runs on `version`."""
        assert version.snapshot, "a batch job's adapters come from folders"
        with naming(version.name):
            served = version.snapshot.digests()
        if self._adapters.setdefault(version.name, served) != served:
            raise ConfigError(
                f"the files of the adapter {version.name!r} changed while the job was running; put the old ones back "
                "to resume, or choose another output"
            )


def _download(source: str) -> Path:
    return find_folder(source, ADAPTER_FILES, AdapterError, commit_of=CONFIG)
