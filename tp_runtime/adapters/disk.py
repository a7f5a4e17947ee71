"""The disk tier: private copies of adapters' files, which nobody else can change."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import shutil
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import torch

from tp_plugins.errors import AdapterError
from tp_runtime.adapters.version import AdapterVersion, File, fingerprint
from tp_runtime.logger import log
from tp_workers.processes import restore_folder

_restoring = threading.RLock()


@dataclass(frozen=True, slots=True, eq=False)
class _TemporaryFile(File):
    """A cleaner of old files may remove it, so `intact` first writes it again."""

    write: Callable[[str], object] = field(kw_only=True)

    def intact(self) -> bool:
        if not os.path.lexists(self.path):
            try:
                self._restore()
            except (OSError, AdapterError) as error:
                log.warning("An adapter's temporary file was removed, and cannot be written again: %s", error)
                return False
        return File.intact(self)

    def _restore(self) -> None:
        with _restoring:
            if not os.path.lexists(self.path):
                restore_folder(Path(self.path).parent)
                try:
                    self.write(partial := f"{self.path}.partial")
                    os.replace(partial, self.path)
                finally:
                    Path(partial).unlink(missing_ok=True)


class _Mapped:
    """Writes contents that may exist nowhere else. A mapping keeps them if the file goes, and takes no descriptor."""

    def __init__(self, write: Callable[[str], object]) -> None:
        self._write = write

    def __call__(self, path: str) -> None:
        self._write(path)
        self._write = torch.from_file(path, shared=True, size=os.path.getsize(path), dtype=torch.uint8).numpy().tofile

    def close(self) -> None:
        """A removed file keeps its disk space for as long as it is mapped."""
        self._write = _refuse_after_close


class Disk:
    """Past the budget, the least recently used copies go, if their adapters can be read again from where they came.

    `in_use` says which may not. `forget` is given a version of `adapter_dir` that cannot do without its copy.
    """

    def __init__(
        self,
        folder: Path,
        budget: int | None,
        in_use: Callable[[AdapterVersion], bool],
        forget: Callable[[AdapterVersion], None],
    ) -> None:
        self._folder, self._in_use, self._forget = folder, in_use, forget
        self._budget = budget or shutil.disk_usage(folder).free // 2
        self._used = 0
        self._freed: deque[int] = deque()  # finalisers run on any thread, even one that holds the lock
        self._recent: OrderedDict[AdapterVersion, None] = OrderedDict()  # those with a copy, or with one on its way
        self._mapped: weakref.WeakSet[_Mapped] = weakref.WeakSet()
        self._numbers = itertools.count()
        self._lock = threading.RLock()
        self._copier = ThreadPoolExecutor(1, "adapter copier")

    def close(self) -> None:
        self._copier.shutdown(cancel_futures=True)
        with self._lock:
            for mapped in self._mapped:
                mapped.close()

    def link(self, path: Path) -> File:
        if (found := fingerprint(path)) is None:
            raise AdapterError(f"cannot read {path.name}")
        return self._create(found[1], found, functools.partial(os.symlink, path.resolve()))

    def store(self, size: int, write: Callable[[str], object]) -> File:
        with self._lock:
            self._mapped.add(mapped := _Mapped(write))
        return self._create(size, None, mapped)

    def copy(self, origin: File) -> File:
        return self.store(origin.size, functools.partial(_copy, origin))

    def touch(self, version: AdapterVersion) -> None:
        """Note a use. A version with no copy is served from its origin while it gets one."""
        with self._lock:
            if version in self._recent:
                self._recent.move_to_end(version)
            elif not version.retired:
                self._recent[version] = None
                if not version.copy:
                    with contextlib.suppress(RuntimeError):  # closed
                        self._copier.submit(self._copy_later, version)

    def discard(self, version: AdapterVersion) -> None:
        """Its files go when the last request lets go of it."""
        with self._lock:
            self._recent.pop(version, None)

    def _copy_later(self, version: AdapterVersion) -> None:
        try:
            version.copy = self._create(version.file.size, None, functools.partial(_copy, version.file))
        except AdapterError as error:
            log.info("The adapter %r is served from its own folder: %s", version.name, error)
            self.discard(version)

    def _make_room(self, size: int) -> None:
        while self._freed:
            self._used -= self._freed.popleft()
        evicted, excess = [], self._used + size - self._budget
        for version in self._recent if excess > 0 else ():
            if version.copy and not version.pinned and not self._in_use(version) and _can_return(version):
                evicted.append(version)
                if (excess := excess - version.copy.size) <= 0:
                    break
        if excess > 0:
            raise AdapterError(
                f"its {size} bytes do not fit in adapter_disk_bytes={self._budget} beside the adapters that are "
                "in use, pinned or held nowhere else; unload some, or raise the budget"
            )
        for version in evicted:
            del self._recent[version]
            if version.origin:
                version.copy = None
            else:
                self._forget(version)

    def _create(self, size: int, found: tuple[int, ...] | None, write: Callable[[str], object]) -> File:
        """A link, with the fingerprint that was `found`, or else a copy."""
        with self._lock:
            if not found:
                self._make_room(size)
                self._used += size
            file = _TemporaryFile(f"{self._folder}/adapter-{next(self._numbers)}", size, found, write=write)
            weakref.finalize(file, _remove, file.path, 0 if found else size, self._freed).atexit = False
        try:
            restore_folder(self._folder)
            write(file.path)
        except OSError as error:
            raise AdapterError(f"cannot keep a copy of it: {error}") from error
        return file


def _refuse_after_close(path: str) -> None:
    raise AdapterError("the runtime is closed")


def _copy(origin: File, path: str) -> None:
    if origin.intact():
        shutil.copyfile(origin.path, path)
    if not origin.intact():
        raise AdapterError("its file changed while it was being read")


def _can_return(version: AdapterVersion) -> bool:
    return version.from_adapter_dir or bool(version.origin and version.origin.intact())


def _remove(path: str, size: int, freed: deque[int]) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
    if size:
        freed.append(size)
