"""The blocks of the KV cache, and the prefix cache over them."""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict

from tp_plugins.batch import BLOCK_SIZE
from tp_runtime.core.request import Request


class KVCacheManager:
    """Ranks run steps in order, so a block may be handed on while an earlier step that names it is still running.

    A full block's hash covers its adapter's version number and every token up to its end. No name is part of it, and
    no number is used twice, so neither another tenant nor a replaced adapter can hit it.
    """

    def __init__(self, num_blocks: int, enable_caching: bool) -> None:
        self.num_blocks, self._enable_caching = num_blocks, enable_caching
        self.num_hit_tokens = 0
        self._empty = list(range(num_blocks - 1, -1, -1))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached and unused; the least recently used first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._ref_counts = [0] * num_blocks

    @property
    def num_free_blocks(self) -> int:
        return len(self._empty) + len(self._evictable)

    def allocate_slots(self, request: Request, watermark: int) -> bool:
        """Give a waiting request room for all its tokens, if `watermark` blocks stay free. It skips a cached prefix."""
        hits = self._find_cached_prefix(request) if self._enable_caching else []
        needed = -(-request.num_new_tokens // BLOCK_SIZE) - len(hits)
        if needed + watermark + sum(block in self._evictable for block in hits) > self.num_free_blocks:
            return False
        for block in hits:
            self._evictable.pop(block, None)
            self._ref_counts[block] += 1
        request.block_table = hits + [self._take_block() for _ in range(needed)]
        request.num_computed_tokens, request.num_cached_blocks = len(hits) * BLOCK_SIZE, len(hits)
        self.num_hit_tokens += request.num_computed_tokens
        return True

    def append_block(self, request: Request) -> bool:
        if not self.num_free_blocks:
            return False
        request.block_table.append(self._take_block())
        return True

    def cache_blocks(self, request: Request) -> None:
        """Let later steps share the blocks that the steps already sent fill with known tokens."""
        full = min(request.num_computed_tokens, request.num_tokens) // BLOCK_SIZE if self._enable_caching else 0
        for index in range(request.num_cached_blocks, full):
            block, block_hash = request.block_table[index], _block_hash(request, index)
            if self._block_of.setdefault(block_hash, block) == block:
                self._hash_of[block] = block_hash
        request.num_cached_blocks = full

    def free(self, request: Request) -> None:
        self.cache_blocks(request)
        for block in reversed(request.block_table):  # a prefix outlives what follows it
            self._ref_counts[block] -= 1
            if block not in self._hash_of:
                self._empty.append(block)
            elif not self._ref_counts[block]:
                self._evictable[block] = None
        request.block_table = []

    def _find_cached_prefix(self, request: Request) -> list[int]:
        """The last token must run, to give the next. So must each one whose successor still needs a log-probability."""
        scored = request.num_scheduled_prompt_logprobs
        first_needed = scored if scored < request.num_prompt_logprobs else request.num_new_tokens - 1
        hits: list[int] = []
        for index in range(first_needed // BLOCK_SIZE):
            if (block := self._block_of.get(_block_hash(request, index))) is None:
                break
            hits.append(block)
        return hits

    def _take_block(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_of[self._hash_of.pop(block)]
        self._ref_counts[block] = 1
        return block


def _block_hash(request: Request, index: int) -> bytes:
    hashes = request.block_hashes
    while len(hashes) <= index:
        parent = hashes[-1] if hashes else (request.adapter.number if request.adapter else 0).to_bytes(32)
        tokens = array("i", request.token_ids[len(hashes) * BLOCK_SIZE : (len(hashes) + 1) * BLOCK_SIZE])
        hashes.append(hashlib.blake2b(parent + tokens.tobytes(), digest_size=32).digest())
    return hashes[index]
