"""Turns a folder, or tensors in memory, into a checked `AdapterVersion`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace
from torch import Tensor

from tp_plugins.errors import AdapterError, ModelError
from tp_plugins.tensors import dtype_of
from tp_runtime.adapters import folders, frozen, npy, packing, values
from tp_runtime.adapters.disk import Disk
from tp_runtime.adapters.peft import BaseModel, match_tensors
from tp_runtime.adapters.settings import Settings
from tp_runtime.adapters.version import AdapterVersion, Description, File, fingerprint
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.checkpoints.files import read_header, read_json
from tp_runtime.loader.executor_config import ExecutorConfig
from tp_runtime.logger import log
from tp_workers.adapters.base import bias_places
from tp_workers.adapters.layout import Layout
from tp_workers.protocol.adapter_messages import Contents, ModuleSources, Stored

_SAFETENSORS, _PICKLE = "adapter_model.safetensors", "adapter_model.bin"
_MAX_HEADER_BYTES = 16 << 20
_MAX_WHOLE_BYTES = 8 << 30  # of a file that has to be read into memory
_CACHE_SIZE = 64  # distinct layouts of adapters

Read = tuple[Description, File | None, File | None]  # with the copy and the origin


class Reader:
    """Safe to call from any thread."""

    def __init__(self, checkpoint: Checkpoint, executor_config: ExecutorConfig, disk: Disk) -> None:
        last_rank, self._checkpoint, self._disk = executor_config.ranks[-1], checkpoint, disk
        self._shards, self._budget = [rank.shard for rank in executor_config.ranks], executor_config.adapter_bytes
        tied, biased = checkpoint.config.tie_word_embeddings, frozenset(bias_places(last_rank.shard))
        self._model = BaseModel(
            last_rank.shard.targets, biased, tied, checkpoint.declares_tied, last_rank.max_lora_rank
        )
        self._dtype = dtype_of(last_rank.shard.dtype)
        self._numbers = itertools.count(1)
        self._describe = functools.lru_cache(_CACHE_SIZE)(self._describe_uncached)
        self._check_base_name = functools.lru_cache(_CACHE_SIZE)(self._warn_of_another_base)
        self._last_match: tuple[bytes, Contents] | None = None
        self._by_header: dict[bytes, tuple[Description, dict[str, Stored]]] = {}

    def from_memory(self, name: str, tensors: Mapping[str, Tensor], config: Any) -> AdapterVersion:
        with naming(name):
            given = config.to_dict() if hasattr(config, "to_dict") else config
            if not isinstance(given, Mapping):
                raise AdapterError("tensors in memory need config=, a LoraConfig or its fields as a dict")
            try:
                plain = msgspec.json.decode(msgspec.json.encode({"peft_type": "LORA", **given}))
            except (TypeError, ValueError, RecursionError) as error:
                raise AdapterError(f"the configuration is not plain data: {error}") from None
            return self._version(name, self._read_tensors(self._settings(plain), tensors))

    def from_folder(self, name: str, folder: Path, lazily: bool = False) -> AdapterVersion:
        """Reading `lazily` leaves the values of a safetensors file for the ranks to check, and makes no copy yet."""
        with naming(name):
            version = self._version(name, self._read_folder(folder, lazily))
            version.from_adapter_dir = lazily
            return version

    def _version(self, name: str, read: Read) -> AdapterVersion:
        if self._checkpoint.changed_basis:
            log.warning(
                "The adapter %r may not fit: the weights of %s may have been rotated or smoothed, and an adapter "
                "trained on the original model would then give wrong answers", name, self._checkpoint.folder,
            )  # fmt: skip
        if unused := read[0].unused:
            log.warning(
                "The adapter %r has tensors that are unused, since no text reads them: %s", name, ", ".join(unused)
            )
        return AdapterVersion(next(self._numbers), name, *read)

    def _read_folder(self, folder: Path, lazily: bool) -> Read:
        if not (folder / folders.CONFIG).is_file():
            if (folder / npy.CONFIG).is_file() and (folder / npy.WEIGHTS).is_file():
                return self._read_npy(folder)
            raise AdapterError(f"{folder} has neither {folders.CONFIG} nor both {npy.CONFIG} and {npy.WEIGHTS}")
        settings = self._settings(read_json(folder / folders.CONFIG, AdapterError))
        if (folder / _SAFETENSORS).is_file():
            return self._read_safetensors(settings, folder / _SAFETENSORS, lazily)
        if (folder / _PICKLE).is_file():
            return self._read_tensors(settings, values.unpickle(_small_enough(folder / _PICKLE)))
        raise AdapterError(f"{folder} has neither {_SAFETENSORS} nor {_PICKLE}")

    def _read_safetensors(self, settings: Settings, path: Path, lazily: bool) -> Read:
        origin = self._disk.link(path)
        key = hashlib.blake2b(_header(path) + msgspec.msgpack.encode((settings, origin.size))).digest()
        if cached := self._by_header.get(key):
            description, tensors = cached
        else:
            header = read_header(path, AdapterError)
            unused = frozen.unused_keys(header, self._model)
            header = {name: place for name, place in header.items() if name not in unused}
            unneeded = frozen.frozen_keys(header, settings, self._checkpoint, self._dtype)
            tensors = {
                name: Stored(place.offset, place.shape, place.dtype)
                for name, place in header.items()
                if name not in unneeded
            }
            contents = match_tensors(settings, tensors, self._model)
            description = self._finish(contents, origin, settings.ensure_weight_tying, unused)
            depends_on_values = unneeded or contents.modules.keys() & {0, self._model.head}
            if not depends_on_values and origin.intact():
                if len(self._by_header) >= _CACHE_SIZE:
                    self._by_header.clear()
                self._by_header[key] = description, tensors
        if lazily:
            return description, None, origin
        copy = self._disk.copy(origin)
        values.check_finite(copy.path, tensors, self._dtype)
        return description, copy, origin

    def _read_tensors(self, settings: Settings, given: Any) -> Read:
        tensors = values.check_tensors(given)
        unused = frozen.unused_keys(tensors, self._model)
        tensors = {name: tensor for name, tensor in tensors.items() if name not in unused}
        for key in frozen.frozen_keys(tensors, settings, self._checkpoint, self._dtype):
            del tensors[key]
        stored, size = packing.lay_out(tensors, self._dtype)
        contents, copy = self._match(settings, stored), self._write(tensors, stored, size)
        return self._finish(contents, copy, settings.ensure_weight_tying, unused), copy, None

    def _match(self, settings: Settings, stored: dict[str, Stored]) -> Contents:
        """A trainer brings the same names and shapes at every step."""
        last, key = self._last_match, msgspec.msgpack.encode((settings, stored))
        if not last or last[0] != key:
            last = self._last_match = key, match_tensors(settings, stored, self._model)
        return last[1]

    def _read_npy(self, folder: Path) -> Read:
        for name in (npy.CONFIG, npy.WEIGHTS):
            _small_enough(folder / name)
        modules, targets = npy.read_npy(folder, self._model), self._model.targets
        tensors = {
            f"{targets[number].name}.{role}": tensor
            for number, parts in modules.items()
            for role, tensor in parts.items()
        }
        stored, size = packing.lay_out(tensors, self._dtype)
        sources = {
            number: ModuleSources({role: stored[f"{targets[number].name}.{role}"] for role in parts})
            for number, parts in modules.items()
        }
        return self._describe(Contents(sources, targets[0].shape[0]).encode()), self._write(tensors, stored, size), None

    def _write(self, tensors: Mapping[str, Tensor], stored: Mapping[str, Stored], size: int) -> File:
        return self._disk.store(size, functools.partial(packing.write, tensors, stored, size, self._dtype))

    def _settings(self, config: Mapping[str, Any]) -> Settings:
        settings = Settings.parse(config)
        self._check_base_name(settings.base_model_name_or_path[:500])
        return settings

    def _warn_of_another_base(self, base: str) -> None:
        """The hub's cache keeps `owner/name` in a folder called `models--owner--name`."""
        name, folder = os.path.basename(base.rstrip("/")).lower(), self._checkpoint.folder
        served = [folder.name, *(part.rpartition("--")[2] for part in folder.parts if part.startswith("models--"))]
        if name and name not in map(str.lower, served):
            log.warning("An adapter was trained on %r, which may not be the model in %s", base, folder)

    def _finish(self, contents: Contents, file: File, tied_factors: bool, unused: Mapping[str, str]) -> Description:
        """What only the values of the embedding and the head can tell."""
        modules, targets, tied = dict(contents.modules), self._model.targets, self._model.tied
        ends = {number: modules[number].tensors for number in (0, self._model.head) if number in modules}
        factors = [parts for parts in ends.values() if "a" in parts]
        if self._model.declares_tied and tied_factors and len(factors) == 2:
            pairs = (factors[0]["a"], factors[1]["b"]), (factors[0]["b"], factors[1]["a"])
            if not all(values.transposes(file.path, *pair) for pair in pairs):
                raise AdapterError(
                    "ensure_weight_tying is set, but the embedding and the head have different factors; to serve "
                    "each as it was saved, set it to false and name both in target_modules"
                )
        # PEFT saves an adapted embedding or head whole. Where that is the model's own, no rank needs it.
        for number, tensors in ends.items():
            name, saved = f"{targets[0 if tied else number].name}.weight", tensors.get("weight")
            if saved and frozen.equals_model(values.source(file.path, saved), name, self._checkpoint, self._dtype):
                modules[number] = replace(modules[number], tensors={r: t for r, t in tensors.items() if r != "weight"})
                if not modules[number].tensors:
                    del modules[number]
        description = self._describe(replace(contents, modules=modules).encode())
        return dataclasses.replace(description, unused=tuple(sorted(set(unused.values())))) if unused else description

    def _describe_uncached(self, encoded: bytes) -> Description:
        contents, targets = Contents.decode(encoded), self._model.targets
        size = max(Layout(contents, shard.targets, self._dtype).size for shard in self._shards)
        if size > self._budget:
            raise AdapterError(
                f"it takes {size} bytes on a rank, more than adapter_gpu_bytes={self._budget}, which unless you set "
                "it is the memory that the weights and one request of max_model_len leave"
            )
        tensors = {number: module.tensors for number, module in contents.modules.items() if module.tensors}
        return Description(
            contents=encoded,
            kind="dora" if any(parts.keys() & {"magnitude", "gain"} for parts in tensors.values()) else "lora",
            rank=max((parts["a"].shape[0] for parts in tensors.values() if "a" in parts), default=0),
            modules=tuple(dict.fromkeys(targets[number].name.rpartition(".")[2] for number in sorted(tensors))),
            size=size,
            vocabulary=contents.vocabulary,
        )


def _small_enough(path: Path) -> Path:
    if (found := fingerprint(path)) and found[1] > _MAX_WHOLE_BYTES:
        raise AdapterError(f"{path.name} is larger than {_MAX_WHOLE_BYTES >> 30} GiB; save the adapter as safetensors")
    return path


def _header(path: Path) -> bytes:
    """A safetensors file's header, unparsed."""
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > _MAX_HEADER_BYTES:
                raise AdapterError(
                    f"{path} is not a safetensors file (a Git LFS pointer, perhaps), or its header is over 16 MiB"
                )
            return file.read(length)
    except OSError as error:
        raise AdapterError(f"cannot read {path}: {error.strerror}") from error


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    try:
        yield
    except (AdapterError, ModelError) as error:  # the second is a failure to read its file
        raise AdapterError(f"cannot load the adapter {name!r}: {error}") from error.__cause__
