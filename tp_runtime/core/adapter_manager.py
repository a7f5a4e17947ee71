"""Which adapters the ranks hold, on their devices and in host memory. It belongs to the engine core's thread."""

from __future__ import annotations

import enum
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import dataclass

from tp_plugins.errors import AdapterError
from tp_runtime.adapters.version import AdapterVersion, File
from tp_runtime.core.kv_cache_manager import KVCacheManager
from tp_runtime.core.request import Request
from tp_runtime.loader.executor_config import ExecutorConfig
from tp_runtime.loader.memory_pool import MemoryPool
from tp_runtime.logger import log
from tp_runtime.options import Options
from tp_runtime.outputs import Tier
from tp_workers.protocol.adapter_messages import Commit, Drop, Forget, Stage, Staged
from tp_workers.protocol.messages import Command

_HOST_BYTES = 4 << 30
_WARNING_INTERVAL = 60.0  # seconds


@dataclass(frozen=True)
class Budget:
    """For each rank."""

    adapter_slots: int
    gpu_bytes: int
    host_bytes: int
    blocks: range  # of the pool, where adapters may lie
    block_bytes: int

    @classmethod
    def of(cls, config: ExecutorConfig, options: Options, pool: MemoryPool) -> Budget:
        host_bytes = _HOST_BYTES if options.adapter_host_bytes is None else options.adapter_host_bytes
        return cls(options.max_loras, config.adapter_bytes, host_bytes, pool.adapter_blocks, pool.block_bytes)


class Shortage(enum.Enum):
    """Why an adapter cannot come in now. The value is the remedy."""

    SLOTS = "raise max_loras"
    BYTES = "raise adapter_gpu_bytes"
    POOL = "lower max_model_len, raise gpu_memory_utilization or use more ranks"
    KV_BLOCKS = "raise gpu_memory_utilization or use more ranks"  # running requests hold the blocks


@dataclass
class _Entry:
    adapter_slot: int
    blocks: range
    awaited: int  # ranks that have yet to stage it
    file: File | None  # that they are reading; None from host memory
    error: str = ""
    users: int = 0  # running requests
    fresh: bool = True  # no request has used it since it came


class AdapterManager:
    """An adapter on the ranks has a slot, and a run of the pool's blocks that it borrows from the KV cache.

    Ranks run commands in order, so both may change hands as soon as no later step will name them. Other threads may
    look up `demand` and call `tier` and `has_slot`.
    """

    def __init__(
        self, budget: Budget, kv_cache_manager: KVCacheManager, ranks: int, send: Callable[[Command], None]
    ) -> None:
        self._budget, self._kv_cache_manager, self._ranks, self._send = budget, kv_cache_manager, ranks, send
        self.hits = self.loads = self.evictions = self.waits = 0
        self._warned = -math.inf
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

    def fetch(
        self, version: AdapterVersion, spared: Container[AdapterVersion], running: Sequence[Request], watermark: int
    ) -> Shortage | None:
        """Start to bring an adapter in, if there is room or idle ones that are not `spared` can make it.

        It leaves the KV cache `watermark` free blocks, and may move those of the `running` requests.
        """
        if isinstance(blocks := self._make_room(version, spared, watermark), Shortage):
            return blocks
        self._kv_cache_manager.lend(blocks, running)
        file = None if version in self._host else version.file
        self._entries[version] = _Entry(self.free_slots.pop(), blocks, self._ranks, file)
        self._staging[version.number] = version
        self.gpu_bytes += version.description.size
        self.loads += 1
        path, contents = (file.path, version.description.contents) if file else ("", b"")
        self._send(Stage(version.number, path, contents, blocks.start))
        return None

    def return_blocks(self, spared: Container[object] = ()) -> bool:
        """Evict an idle adapter, if one holds blocks that the KV cache could use."""
        for version in self._idle(spared):
            if self._kv_cache_manager.overlap(self._entries[version].blocks):
                self._evict(version)
                return True
        return False

    def evict_all(self) -> None:
        """None may be in use, or on its way."""
        for version in list(self._entries):
            self._drop(version, keep=self._keep(version, None))

    def note_wait(self, shortage: Shortage) -> None:
        """A request could run, but for room for its adapter."""
        self.waits += 1
        if (now := time.monotonic()) - self._warned > _WARNING_INTERVAL:
            self._warned = now
            log.warning(
                "Requests are waiting for room for their adapters, beside the %d on the ranks (%.2f GB each rank). "
                "For larger batches, %s", len(self._entries), self.gpu_bytes / 1e9, shortage.value,
            )  # fmt: skip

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

    def _idle(self, spared: Container[object]) -> list[AdapterVersion]:
        """In the order in which they go: the least recently used first, but those that a queued request wants last."""
        idle = [
            version
            for version, entry in self._entries.items()
            if not (entry.users or entry.awaited or version.pinned or version in spared)
        ]
        return sorted(idle, key=self.demand.__contains__)

    def _make_room(
        self, version: AdapterVersion, spared: Container[AdapterVersion], watermark: int
    ) -> range | Shortage:
        idle = self._idle(spared)
        for count in range(len(idle) + 1):
            if isinstance(place := self._place(version, set(idle[:count]), watermark), range):
                for leaving in idle[:count]:
                    self._evict(leaving, version)
                return place
        unpinned = {other for other in self._entries if not other.pinned}
        if isinstance(shortage := self._place(version, unpinned, None), Shortage):
            raise AdapterError(
                f"the adapter {version.name!r} cannot fit beside the {len(self._entries) - len(unpinned)} pinned "
                f"ones; unload one, or {shortage.value}"
            )
        return place

    def _place(
        self, version: AdapterVersion, leaving: Collection[AdapterVersion], watermark: int | None
    ) -> range | Shortage:
        """The last run of blocks that would hold the adapter, once those that are `leaving` have gone."""
        budget, size, kv_cache = self._budget, version.description.size, self._kv_cache_manager
        if not self.free_slots and not leaving:
            return Shortage.SLOTS
        if self.gpu_bytes + size - sum(other.description.size for other in leaving) > budget.gpu_bytes:
            return Shortage.BYTES
        length, stop = -(-size // budget.block_bytes), budget.blocks.stop
        taken = [entry.blocks for other, entry in self._entries.items() if other not in leaving]
        for run in sorted(taken, key=lambda run: (run.start, run.stop), reverse=True):
            if stop - run.stop >= length:
                break
            stop = run.start
        if (blocks := range(stop - length, stop)).start < budget.blocks.start:
            return Shortage.POOL
        borrowed = len(kv_cache.overlap(blocks))
        returned = sum(len(kv_cache.overlap(self._entries[other].blocks)) for other in leaving)
        if watermark is not None and borrowed > returned and borrowed + watermark > kv_cache.num_free_blocks + returned:
            return Shortage.KV_BLOCKS
        return blocks

    def _evict(self, version: AdapterVersion, arriving: AdapterVersion | None = None) -> None:
        self._drop(version, keep=self._keep(version, arriving))
        self.evictions += 1

    def _keep(self, version: AdapterVersion, arriving: AdapterVersion | None) -> bool:
        """Whether an adapter that leaves the device is to be copied to host memory, where room is then made."""
        if version in self._host:  # from an earlier time
            self._host.move_to_end(version)
            return False
        size, budget = version.description.size, self._budget.host_bytes
        needed = [one for one in (arriving, *self._staging.values()) if one and one in self._host]
        if size + sum(one.description.size for one in needed) > budget:
            return False
        while self.host_bytes + size > budget:
            self._forget(next(one for one in self._host if one not in needed))
        self._host[version] = None
        self.host_bytes += size
        return True

    def _drop(self, version: AdapterVersion, keep: bool) -> None:
        entry = self._entries.pop(version)
        self.free_slots.append(entry.adapter_slot)
        self._kv_cache_manager.take_back(entry.blocks)
        self.gpu_bytes -= version.description.size
        self._send(Drop(version.number, keep))

    def _forget(self, version: AdapterVersion) -> None:
        del self._host[version]
        self.host_bytes -= version.description.size
        self._send(Forget(version.number))
