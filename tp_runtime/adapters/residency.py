"""Which adapters have a slot on the ranks. It belongs to the coordinator's thread."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from tp_plugins.errors import AdapterError
from tp_runtime.adapters.library import Version
from tp_workers.adapter_messages import Commit, Drop, Stage, Staged
from tp_workers.messages import Command


@dataclass
class _Entry:
    version: Version
    slot: int
    awaited: int  # ranks that have yet to stage it
    error: str = ""
    users: int = 0
    fresh: bool = True  # the request that asked for it has not run yet


class Residency:
    """Ranks obey commands in order, so a slot may change hands as soon as no later step will name it."""

    def __init__(self, slots: int, ranks: int, send: Callable[[Command], None]) -> None:
        self._ranks, self._send = ranks, send
        self.hits = self.loads = self.evictions = 0
        self._free = list(range(slots, 0, -1))
        self._entries: OrderedDict[int, _Entry] = OrderedDict()  # the least recently used first

    @property
    def loading(self) -> bool:
        return any(entry.awaited for entry in self._entries.values())

    def acquire(self, version: Version) -> int | None:
        """The adapter's slot, held until `release`. None means not yet: it is on its way, or every slot is in use."""
        entry = self._entries.get(version.number)
        if entry is None:
            if self._free or self._evict():
                self._entries[version.number] = _Entry(version, self._free.pop(), self._ranks)
                self.loads += 1
                self._send(Stage(version.number, version.modules))
            return None
        if entry.awaited:
            return None
        if entry.error:
            self._drop(entry)
            raise AdapterError(f"the adapter {version.name!r} failed to load: {entry.error}")
        self.hits += not entry.fresh
        entry.users, entry.fresh = entry.users + 1, False
        return entry.slot

    def has_slot(self, version: Version) -> bool:
        return version.number in self._entries

    def release(self, version: Version) -> None:
        self._entries[version.number].users -= 1
        self._entries.move_to_end(version.number)

    def abandon(self, version: Version) -> None:
        """A request that was waiting for this adapter has gone."""
        if entry := self._entries.get(version.number):
            entry.fresh = False

    def staged(self, reply: Staged) -> None:
        entry = self._entries[reply.version]
        entry.awaited, entry.error = entry.awaited - 1, entry.error or reply.error
        if not entry.awaited and not entry.error:
            self._send(Commit(reply.version, entry.slot))

    def _evict(self) -> bool:
        idle = next((one for one in self._entries.values() if not (one.users or one.awaited or one.fresh)), None)
        if idle:
            self.evictions += 1
            self._drop(idle)
        return idle is not None

    def _drop(self, entry: _Entry) -> None:
        del self._entries[entry.version.number]
        self._free.append(entry.slot)
        self._send(Drop(entry.version.number))
