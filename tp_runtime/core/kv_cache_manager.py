"""The blocks of the KV cache, and the prefixes that they hold."""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict

from tp_plugins.batch import BLOCK_SIZE
from tp_runtime.core.request import Request


class KVCacheManager:
    """Ranks run steps in order, so a block may be handed on while an earlier step that names it is still running.

    A full block's key is a digest of its adapter's version number and of every token up to its end. No name is part of
    it, and no number is used twice, so neither another tenant nor a replaced adapter can meet it.
    """

    def __init__(self, num_blocks: int, caching: bool) -> None:
        self.num_blocks, self._caching = num_blocks, caching
        self.reused_tokens = 0
        self._empty = list(range(num_blocks - 1, -1, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # with a key and no users; the least recently used first
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._users = [0] * num_blocks

    @property
    def num_free_blocks(self) -> int:
        return len(self._empty) + len(self._idle)

    def allocate_slots(self, request: Request, spare: int) -> bool:
        """Give a request room for all that it can run now, if that leaves `spare` blocks. It skips what is cached."""
        found = self._cached_prefix(request) if self._caching else []
        needed = -(-request.num_new_tokens // BLOCK_SIZE) - len(found)
        if needed + spare + sum(block in self._idle for block in found) > self.num_free_blocks:
            return False
        for block in found:
            self._idle.pop(block, None)
            self._users[block] += 1
        request.block_table = found + [self._take() for _ in range(needed)]
        request.num_computed_tokens, request.published = len(found) * BLOCK_SIZE, len(found)
        self.reused_tokens += request.num_computed_tokens
        return True

    def grow(self, request: Request) -> bool:
        if not self.num_free_blocks:
            return False
        request.block_table.append(self._take())
        return True

    def cache_blocks(self, request: Request) -> None:
        """Let later steps share the blocks that the steps already sent fill with known tokens."""
        full = min(request.num_computed_tokens, request.num_tokens) // BLOCK_SIZE if self._caching else 0
        for index in range(request.published, full):
            block, key = request.block_table[index], _key(request, index)
            if self._by_key.setdefault(key, block) == block:
                self._keys[block] = key
        request.published = full

    def free(self, request: Request) -> None:
        self.cache_blocks(request)
        for block in reversed(request.block_table):  # a prefix outlives what follows it
            self._users[block] -= 1
            if block not in self._keys:
                self._empty.append(block)
            elif not self._users[block]:
                self._idle[block] = None
        request.block_table = []

    def _cached_prefix(self, request: Request) -> list[int]:
        """The last token must run, to give the next. So must each one whose successor has yet to be scored."""
        first_needed = request.scores_sent if request.scores_sent < request.to_score else request.num_new_tokens - 1
        found: list[int] = []
        while (
            len(found) < first_needed // BLOCK_SIZE
            and (block := self._by_key.get(_key(request, len(found)))) is not None
        ):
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
    keys = request.block_hashes
    while len(keys) <= index:
        before = keys[-1] if keys else (request.adapter.number if request.adapter else 0).to_bytes(32)
        tokens = array("i", request.token_ids[len(keys) * BLOCK_SIZE : (len(keys) + 1) * BLOCK_SIZE])
        keys.append(hashlib.blake2b(before + tokens.tobytes(), digest_size=32).digest())
    return keys[index]
