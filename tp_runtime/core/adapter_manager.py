"""Which adapters the ranks hold, on their devices and in host memory. It belongs to the engine core's thread."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Container
from dataclasses import dataclass

from tp_plugins.errors import AdapterError
from tp_runtime.adapters.version import AdapterVersion, File
from tp_runtime.core.request import Request
from tp_runtime.loader.executor_config import ExecutorConfig
from tp_runtime.logger import log
from tp_runtime.options import Options
from tp_runtime.outputs import Tier
from tp_workers.protocol.adapter_messages import Commit, Drop, Forget, Stage, Staged
from tp_workers.protocol.messages import Command

_HOST_BYTES = 4 << 30


@dataclass(frozen=True)
class Budget:
    """For each rank."""

    adapter_slots: int
    gpu_bytes: int
    host_bytes: int

    @classmethod
    def of(cls, config: ExecutorConfig, options: Options) -> Budget:
        host_bytes = _HOST_BYTES if options.adapter_host_bytes is None else options.adapter_host_bytes
        return cls(options.max_loras, config.ranks[0].adapter_bytes, host_bytes)


@dataclass
class _Entry:
    adapter_slot: int
    awaited: int  # ranks that have yet to stage it
    file: File | None  # that they are reading; None from host memory
    error: str = ""
    users: int = 0  # running requests
    fresh: bool = True  # no request has used it since it came


class AdapterManager:
    """Ranks run commands in order, so a slot may change hands as soon as no later step will name it.

    Other threads may look up `demand` and call `tier` and `has_slot`.
    """

    def __init__(self, budget: Budget, ranks: int, send: Callable[[Command], None]) -> None:
        self._budget, self._ranks, self._send = budget, ranks, send
        self.hits = self.loads = self.evictions = 0
        self.gpu_bytes = self.host_bytes = 0
        self.free_slots = list(range(budget.adapter_slots, 0, -1))
        self.demand: dict[AdapterVersion, dict[Request, None]] = {}  # unfinished requests, in order
        self._entries: OrderedDict[AdapterVersion, _Entry] = OrderedDict()  # the least recently used first
        self._host: OrderedDict[AdapterVersion, None] = OrderedDict()
        self._staging: dict[int, AdapterVersion] = {}

    @property
    def loading(self) -> bool:
        return bool(self._staging)

    def has_slot(self, version: AdapterVersion) -> bool:
        return version in self._entries

    def ready(self, version: AdapterVersion) -> bool:
        entry = self._entries.get(version)
        return entry is not None and not entry.awaited

    def tier(self, version: AdapterVersion) -> Tier:
        return "gpu" if self.ready(version) else "host" if version in self._host else "disk"

    def add_demand(self, version: AdapterVersion, request: Request) -> None:
        self.demand.setdefault(version, {})[request] = None

    def remove_demand(self, version: AdapterVersion, request: Request) -> None:
        del self.demand[version][request]
        if not self.demand[version]:
            del self.demand[version]
            self.purge(version)

    def fetch(self, version: AdapterVersion, spared: Container[AdapterVersion]) -> bool:
        """Start to bring an adapter in, if there is room or idle ones that are not `spared` can make it."""
        if not self._make_room(version, spared):
            return False
        file = None if version in self._host else version.file
        self._entries[version] = _Entry(self.free_slots.pop(), self._ranks, file)
        self._staging[version.number] = version
        self.gpu_bytes += version.description.size
        self.loads += 1
        self._send(Stage(version.number, file.path if file else "", version.description.contents if file else b""))
        return True

    def acquire(self, version: AdapterVersion) -> int:
        """The slot of an adapter that is `ready`, held until `release`."""
        entry = self._entries[version]
        self.hits += not entry.fresh
        entry.users, entry.fresh = entry.users + 1, False
        return entry.adapter_slot

    def release(self, version: AdapterVersion) -> None:
        self._entries[version].users -= 1
        self._entries.move_to_end(version)

    def staged(self, reply: Staged) -> tuple[list[Request], AdapterError] | None:
        """Commit on all ranks or on none. A failure is returned with the requests that it ends."""
        version = self._staging[reply.version]
        entry = self._entries[version]
        entry.error = entry.error or reply.error
        if entry.awaited > 1:
            entry.awaited -= 1
            return None
        del self._staging[reply.version]
        file, error = entry.file, entry.error
        if file and not file.intact():
            error = "its file changed while it was being read"
        if not error:
            self._send(Commit(version.number, entry.adapter_slot))
            entry.awaited, entry.file = 0, None
            self.purge(version)
            return None
        self._drop(version, keep=False)
        if file is None:
            log.warning("The adapter %r will be read from its file, not from host memory: %s", version.name, error)
            self._forget(version)
            return None
        if file is not version.file and not file.intact():  # a copy was made in time
            return None
        version.failed = True
        return list(self.demand.get(version, ())), AdapterError(f"cannot load the adapter {version.name!r}: {error}")

    def purge(self, version: AdapterVersion) -> None:
        """Free what a retired version holds, once no request wants it."""
        if version.retired and version not in self.demand and version.number not in self._staging:
            if version in self._entries:
                self._drop(version, keep=False)
            if version in self._host:
                self._forget(version)

    def _make_room(self, version: AdapterVersion, spared: Container[AdapterVersion]) -> bool:
        """The least recently used go, but those that a queued request wants go last."""
        adapter_slots, excess = len(self.free_slots), self.gpu_bytes + version.description.size - self._budget.gpu_bytes
        if adapter_slots and excess <= 0:
            return True
        entries = self._entries.items()
        idle = [one for one, entry in entries if not (entry.users or entry.awaited or one.pinned or one in spared)]
        idle.sort(key=self.demand.__contains__)
        for count, one in enumerate(idle, 1):
            if (excess := excess - one.description.size) <= 0:
                for leaving in idle[:count]:
                    self._drop(leaving, keep=self._keep(leaving, version))
                self.evictions += count
                return True
        pinned = [one.description.size for one in self._entries if one.pinned]
        if len(pinned) == self._budget.adapter_slots or sum(pinned) + version.description.size > self._budget.gpu_bytes:
            raise AdapterError(
                f"the adapter {version.name!r} cannot fit beside the {len(pinned)} pinned ones; unload one, or raise "
                "max_loras or adapter_gpu_bytes"
            )
        return False

    def _keep(self, version: AdapterVersion, arriving: AdapterVersion) -> bool:
        """Whether an adapter that leaves the device is to be copied to host memory, where room is then made."""
        if version in self._host:  # from an earlier time
            self._host.move_to_end(version)
            return False
        size, budget = version.description.size, self._budget.host_bytes
        needed = [one for one in (arriving, *self._staging.values()) if one in self._host]
        if size + sum(one.description.size for one in needed) > budget:
            return False
        while self.host_bytes + size > budget:
            self._forget(next(one for one in self._host if one not in needed))
        self._host[version] = None
        self.host_bytes += size
        return True

    def _drop(self, version: AdapterVersion, keep: bool) -> None:
        self.free_slots.append(self._entries.pop(version).adapter_slot)
        self.gpu_bytes -= version.description.size
        self._send(Drop(version.number, keep))

    def _forget(self, version: AdapterVersion) -> None:
        del self._host[version]
        self.host_bytes -= version.description.size
        self._send(Forget(version.number))
