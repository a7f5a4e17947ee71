"""Which of the pool's blocks are in use, and the prefix cache over them."""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable

from tp_plugins.batch import BLOCK_SIZE
from tp_runtime.core.request import Request


class BlockPool:
    """Ranks run steps in order, so a block may be handed on while an earlier step that names it is still running."""

    def __init__(self, num_blocks: int) -> None:
        self.block_of: dict[bytes, int] = {}  # the prefix cache
        self._key_of: dict[int, bytes] = {}
        self._empty = list(range(num_blocks - 1, -1, -1))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached and unused; the least recently used first
        self._ref_counts = [0] * num_blocks

    @property
    def num_free_blocks(self) -> int:
        return len(self._empty) + len(self._evictable)

    def num_unused(self, blocks: Iterable[int]) -> int:
        return sum(not self._ref_counts[block] for block in blocks)

    def take(self, count: int) -> list[int]:
        blocks = [self._empty.pop() if self._empty else self._evict(next(iter(self._evictable))) for _ in range(count)]
        for block in blocks:
            self._ref_counts[block] = 1
        return blocks

    def ref(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._evictable.pop(block, None)
            self._ref_counts[block] += 1

    def unref(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._ref_counts[block] -= 1
            if block not in self._key_of:
                self._empty.append(block)
            elif not self._ref_counts[block]:
                self._evictable[block] = None

    def cache(self, key: bytes, block: int) -> None:
        """The first block that is offered for a key keeps it."""
        if self.block_of.setdefault(key, block) == block:
            self._key_of[block] = key

    def discard(self, key: bytes) -> None:
        """Evict the key's block ahead of its turn, if nobody uses it."""
        if (block := self.block_of.get(key, -1)) in self._evictable:
            self._empty.append(self._evict(block))

    def withdraw(self, blocks: range) -> dict[int, int]:
        """Stop using a run of blocks, no more than are free. Gives the new place of each one that is in use."""
        self._empty = [block for block in self._empty if block not in blocks]
        for block in self._evictable.keys() & blocks:
            self._evict(block)
        used = [block for block in blocks if self._ref_counts[block]]
        moves = dict(zip(used, self.take(len(used)), strict=True))
        for old, new in moves.items():
            self._ref_counts[new], self._ref_counts[old] = self._ref_counts[old], 0
            if key := self._key_of.pop(old, None):
                self._key_of[new], self.block_of[key] = key, new
        return moves

    def restore(self, blocks: range) -> None:
        """They will be used last, since another adapter may soon want them."""
        self._empty[:0] = reversed(blocks)

    def _evict(self, block: int) -> int:
        del self._evictable[block], self.block_of[self._key_of.pop(block)]
        return block


def block_hash(request: Request, index: int) -> bytes:
    """It covers the request's `root_hash`, and every token up to the block's end."""
    hashes = request.block_hashes
    while len(hashes) <= index:
        start = len(hashes) * BLOCK_SIZE
        hashes.append(hash_tokens(request, len(hashes), request.token_ids[start : start + BLOCK_SIZE]))
    return hashes[index]


def hash_tokens(request: Request, index: int, token_ids: list[int]) -> bytes:
    """Of these tokens, after the request's first `index` blocks."""
    parent = block_hash(request, index - 1) if index else request.root_hash
    return hashlib.blake2b(parent + array("i", token_ids).tobytes(), digest_size=32).digest()
