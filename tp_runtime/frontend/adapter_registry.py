"""Adapter names, and the unchanging version behind each."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from tp_plugins.errors import AdapterError, UnknownAdapterError
from tp_runtime.adapters.disk import Disk
from tp_runtime.adapters.folders import AdapterDir, find_adapter
from tp_runtime.adapters.reader import Reader, naming
from tp_runtime.adapters.snapshot import Snapshot
from tp_runtime.adapters.tokenizers import AdapterTokenizers
from tp_runtime.adapters.version import AdapterVersion
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.core.client import EngineCoreClient
from tp_runtime.core.request import Request
from tp_runtime.logger import log
from tp_runtime.options import Options
from tp_runtime.outputs import AdapterInfo, Tier
from tp_runtime.tokenizer import Tokenizer

AdapterSource = str | os.PathLike[str] | Mapping[str, Tensor]

_MAX_NAME = 255
_POLL_SECONDS, _MAX_POLL_SECONDS = 0.002, 0.25
_TIERS: tuple[Tier, ...] = ("gpu", "host", "disk")


class AdapterRegistry:
    """Safe to call from any thread but an engine core's, or the output thread."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        options: Options,
        core_client: EngineCoreClient,
        folder: Path,
    ) -> None:
        self._client, self._cores, executor_config = core_client, core_client.cores, core_client.executor_config
        self._slots, self._bytes = options.max_loras, executor_config.adapter_bytes
        self._dir = AdapterDir(options.adapter_dir)
        self._disk = Disk(folder, options.adapter_disk_bytes, self._in_use, self._remove)
        self._reader = Reader(checkpoint, executor_config, self._disk)
        self._tokenizers = AdapterTokenizers(tokenizer)
        self._versions: dict[str, AdapterVersion] = {}
        self._num_versions: dict[str, int] = {}  # that each name has had; an unload does not reset it
        self._retired: weakref.WeakSet[AdapterVersion] = weakref.WeakSet()  # that requests still refer to
        self._lock = threading.Lock()  # nothing else is taken while it is held
        self.pinning = threading.Lock()  # the ranks neither fall asleep nor wake up while it is held

    def close(self) -> None:
        self._disk.close()

    def load(
        self, name: str, source: AdapterSource, replace: bool = False, config: Any = None, pin: bool | None = None,
        revision: str | None = None,
    ) -> None:  # fmt: skip
        """The name changes hands last, so a failure changes nothing."""
        check_name(name)
        self._check_free(name, replace)
        version = self._read(name, source, config, revision)
        old = self._versions.get(name)
        if old is not None and old.pinned if pin is None else pin:
            with self.pinning:
                self._publish_pinned(version, replace)
        else:
            self._publish(version, replace)

    def unload(self, name: str) -> None:
        for seconds in self.begin_unload(name):
            time.sleep(seconds)

    def begin_unload(self, name: str) -> Iterator[float]:
        """Take the name away. Gives how long to sleep, until no request uses it, under this version or an earlier one.

        The iterator never blocks, so that an event loop can wait with no thread.
        """
        if not isinstance(name, str) or not (name in self._versions or self._dir.find(name)):
            raise unknown_adapter(name)
        if version := self._versions.get(name):
            self._remove(version)
        with self._lock:
            retired = [old for old in self._retired if old.name == name]
        start = time.monotonic()
        return (min(_POLL_SECONDS + (time.monotonic() - start) / 20, _MAX_POLL_SECONDS) for _ in self._drain(retired))

    def restore_pins(self) -> None:
        """After a sleep. The caller holds `pinning`."""
        for version in list(self._versions.values()):
            if version.pinned:
                self._bring_to_ranks(version)

    def names(self) -> list[str]:
        return list(dict.fromkeys([*self._versions, *self._dir.names()]))

    def resident_names(self) -> list[str]:
        """Those in the GPU pool of some group."""
        versions = list(self._versions.values())
        return [one.name for one in versions if any(core.adapter_tier(one) == "gpu" for core in self._cores)]

    def get(self, name: str) -> AdapterVersion:
        version = self._find(name)
        self._disk.touch(version)
        return version

    def describe(self) -> list[AdapterInfo]:
        infos = []
        for name in self.names():
            try:
                version = self._versions.get(name) or self._find(name)
            except AdapterError as error:
                log.warning("Not listed: %s", error)
                continue
            tiers = [core.adapter_tier(version) for core in self._cores]
            description = version.description
            infos.append(
                AdapterInfo(
                    name=name, kind=description.kind, rank=description.rank, modules=description.modules,
                    size=description.size, tier=min(tiers, key=_TIERS.index), pinned=version.pinned,
                    unused=description.unused, version=version.ordinal,
                )
            )  # fmt: skip
        return infos

    def _read(self, name: str, source: AdapterSource, config: Any, revision: str | None) -> AdapterVersion:
        if isinstance(source, Mapping):
            if revision is not None:
                raise AdapterError("revision= goes with a hub id")
            return self._reader.from_memory(name, source, config)
        if config is not None:
            raise AdapterError("config= goes with tensors in memory; a folder has its own adapter_config.json")
        return self._read_folder(name, find_adapter(source, revision))

    def _read_folder(self, name: str, folder: Path, lazily: bool = False) -> AdapterVersion:
        snapshot = Snapshot(folder)
        version = self._reader.from_folder(name, folder, lazily)
        with naming(name):
            self._tokenizers.attach(version, folder)
            snapshot.check_unchanged()
            if not lazily:  # its folder may now go; `adapter_dir` is spared the reading unless a batch job asks
                snapshot.digests()
        version.snapshot = snapshot
        return version

    def _find(self, name: str) -> AdapterVersion:
        if not isinstance(name, str):
            raise unknown_adapter(name)
        if version := self._versions.get(name):
            if version.file.intact() and not (version.failed and version.from_adapter_dir):
                return version
            if not version.from_adapter_dir:
                raise AdapterError(
                    f"the adapter {name!r} left the disk tier, and its own file has since changed or gone; load it "
                    "again with replace=True"
                )
            self._remove(version)
        if (folder := self._dir.find(name)) is None:
            raise unknown_adapter(name)
        self._dir.check_links(folder)
        version = self._read_folder(name, folder, lazily=True)
        with self._lock:
            if name not in self._versions:
                self._name(version)
            version = self._versions[name]
        if version.copy:
            self._disk.touch(version)
        return version

    def _check_free(self, name: str, replace: bool) -> None:
        if not replace and (name in self._versions or self._dir.find(name)):
            raise AdapterError(f"an adapter named {name!r} is loaded already; pass replace=True to replace it")

    def _name(self, version: AdapterVersion) -> None:
        version.ordinal = self._num_versions[version.name] = self._num_versions.get(version.name, 0) + 1
        self._versions[version.name] = version

    def _publish(self, version: AdapterVersion, replace: bool) -> None:
        with self._lock:
            self._check_free(version.name, replace)
            old = self._versions.get(version.name)
            self._name(version)
        self._disk.touch(version)
        if old:
            self._retire(old)

    def _publish_pinned(self, version: AdapterVersion, replace: bool) -> None:
        pinned = [other for other in list(self._versions.values()) if other.pinned]
        old = [other for other in pinned if other.name == version.name]
        sizes = [other.description.size for other in (*pinned, version) if other not in old]
        if len(sizes) > self._slots or sum(sizes) > self._bytes:
            raise AdapterError(
                f"cannot pin {version.name!r}: {len(sizes)} pinned adapters of {sum(sizes)} bytes would not fit in "
                f"max_loras={self._slots} and adapter_gpu_bytes={self._bytes}"
            )
        for other in (version, *old):
            other.pinned = other is version
        try:
            self._bring_to_ranks(version)
            self._publish(version, replace)
        except BaseException:
            for other in old:
                other.pinned = not other.retired
            self._retire(version)
            raise

    def _bring_to_ranks(self, version: AdapterVersion) -> None:
        for core in self._cores:
            if core.healthy and not self._client.sleeping:
                core.load_adapter(version)

    def _remove(self, version: AdapterVersion) -> None:
        with self._lock:
            if self._versions.get(version.name) is version:
                del self._versions[version.name]
        self._retire(version)

    def _retire(self, version: AdapterVersion) -> None:
        version.retired, version.pinned = True, False
        self._disk.discard(version)
        with self._lock:
            self._retired.add(version)
        for core in self._cores:
            core.retire_adapter(version)

    def _in_use(self, version: AdapterVersion) -> bool:
        return bool(self._requests(version))

    def _requests(self, version: AdapterVersion) -> list[Request]:
        return [request for core in self._cores for request in core.requests_using(version)]

    def _drain(self, versions: list[AdapterVersion]) -> Iterator[None]:
        yield from self._synchronize()
        for request in [request for version in versions for request in self._requests(version)]:
            while not request.is_finished:
                yield
        yield from self._synchronize()

    def _synchronize(self) -> Iterator[None]:
        for reached in [core.barrier() for core in self._cores]:
            while not reached.is_set():
                yield


def check_name(name: object) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= _MAX_NAME or not name.isprintable():
        raise AdapterError(f"an adapter's name is 1 to {_MAX_NAME} printable characters, not {name!r:.80}")


def unknown_adapter(name: object) -> UnknownAdapterError:
    return UnknownAdapterError(f"unknown adapter {name!r:.80}; load it with load_adapter, or put it in adapter_dir")
