"""The blocks of the KV cache, and the prefixes that they hold."""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict

from tp_plugins.batch import PAGE
from tp_runtime.core.request import Request


class Blocks:
    """Ranks run steps in order, so a block may be handed on while an earlier step that names it is still running.

    A full block's key is a digest of its adapter's version number and of every token up to its end. No name is part of
    it, and no number is used twice, so neither another tenant nor a replaced adapter can meet it.
    """

    def __init__(self, count: int, caching: bool) -> None:
        self.count, self._caching = count, caching
        self.reused_tokens = 0
        self._empty = list(range(count - 1, -1, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # with a key and no users; the least recently used first
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._users = [0] * count

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    def admit(self, request: Request, spare: int) -> bool:
        """Give a request room for all that it can run now, if that leaves `spare` blocks. It skips what is cached."""
        found = self._cached_prefix(request) if self._caching else []
        needed = -(-request.wanted // PAGE) - len(found)
        if needed + spare + sum(block in self._idle for block in found) > self.free:
            return False
        for block in found:
            self._idle.pop(block, None)
            self._users[block] += 1
        request.blocks = found + [self._take() for _ in range(needed)]
        request.computed, request.published = len(found) * PAGE, len(found)
        self.reused_tokens += request.computed
        return True

    def grow(self, request: Request) -> bool:
        if not self.free:
            return False
        request.blocks.append(self._take())
        return True

    def publish(self, request: Request) -> None:
        """Let later steps share the blocks that the steps already sent fill with known tokens."""
        full = min(request.computed, request.known) // PAGE if self._caching else 0
        for index in range(request.published, full):
            block, key = request.blocks[index], _key(request, index)
            if self._by_key.setdefault(key, block) == block:
                self._keys[block] = key
        request.published = full

    def release(self, request: Request) -> None:
        self.publish(request)
        for block in reversed(request.blocks):  # a prefix outlives what follows it
            self._users[block] -= 1
            if block not in self._keys:
                self._empty.append(block)
            elif not self._users[block]:
                self._idle[block] = None
        request.blocks = []

    def _cached_prefix(self, request: Request) -> list[int]:
        """The last token must run, to give the next. So must each one whose successor has yet to be scored."""
        first_needed = request.scores_sent if request.scores_sent < request.to_score else request.wanted - 1
        found: list[int] = []
        while len(found) < first_needed // PAGE and (block := self._by_key.get(_key(request, len(found)))) is not None:
            found.append(block)
        return found

    def _take(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._by_key[self._keys.pop(block)]
        self._users[block] = 1
        return block


def _key(request: Request, index: int) -> bytes:
    keys = request.block_keys
    while len(keys) <= index:
        before = keys[-1] if keys else (request.adapter.number if request.adapter else 0).to_bytes(32)
        tokens = array("i", request.tokens[len(keys) * PAGE : (len(keys) + 1) * PAGE])
        keys.append(hashlib.blake2b(before + tokens.tobytes(), digest_size=32).digest())
    return keys[index]
