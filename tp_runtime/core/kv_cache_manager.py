"""The blocks of the KV cache, and the prefix cache over them."""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable

from tp_plugins.batch import BLOCK_SIZE
from tp_runtime.core.request import Request
from tp_workers.protocol.messages import CopyBlocks

_MIN_COPIED_TOKENS = 16  # of a prompt's last block; fewer are computed again


class KVCacheManager:
    """Ranks run steps in order, so a block may be handed on while an earlier step that names it is still running.

    A full block's hash covers its adapter's version number and every token up to its end. No name is part of it, and
    no number is used twice, so neither another tenant nor a replaced adapter can hit it.
    """

    def __init__(self, num_blocks: int, enable_caching: bool, send: Callable[[CopyBlocks], None]) -> None:
        self.num_blocks, self._enable_caching, self._send = num_blocks, enable_caching, send
        self.num_hit_tokens = self._num_lent_blocks = 0
        self._empty = list(range(num_blocks - 1, -1, -1))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached and unused; the least recently used first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._ref_counts = [0] * num_blocks
        self._by_prompt: dict[bytes, Request] = {}  # a running request for each prompt

    @property
    def num_free_blocks(self) -> int:
        return len(self._empty) + len(self._evictable)

    @property
    def usage(self) -> float:
        """The share that requests hold, of the blocks that adapters do not."""
        return 1 - self.num_free_blocks / (self.num_blocks - self._num_lent_blocks)

    def allocate_slots(self, request: Request, watermark: int) -> bool:
        """Give a waiting request room for all its tokens, if `watermark` blocks stay free. It skips a cached prefix."""
        hits = self._find_cached_prefix(request) if self._enable_caching else []
        needed = -(-request.num_new_tokens // BLOCK_SIZE) - len(hits)
        if needed + watermark + sum(block in self._evictable for block in hits) > self.num_free_blocks:
            return False
        for block in hits:
            self._ref(block)
        request.block_table = hits + [self._take_block() for _ in range(needed)]
        request.num_computed_tokens, request.num_cached_blocks = len(hits) * BLOCK_SIZE, len(hits)
        if prompt_hash := self._prompt_hash(request):
            twin = self._by_prompt.setdefault(prompt_hash, request)
            if needed == 1 and twin.num_computed_tokens >= twin.num_prompt_tokens:
                self._send(CopyBlocks({twin.block_table[len(hits)]: request.block_table[-1]}))
                request.num_computed_tokens = request.num_tokens - 1
        self.num_hit_tokens += request.num_computed_tokens
        return True

    def awaits_twin(self, request: Request) -> bool:
        """Whether its prompt is being prefilled for another request, whose last block it could copy a step later."""
        twin = self._by_prompt.get(self._prompt_hash(request))
        return twin is not None and twin.num_computed_tokens < twin.num_prompt_tokens

    def append_block(self, request: Request) -> bool:
        """Give a request whose blocks are full another."""
        self._deduplicate(request)
        if not self.num_free_blocks:
            return False
        request.block_table.append(self._take_block())
        return True

    def cache_blocks(self, request: Request, num_scheduled_tokens: int = 0) -> None:
        """Offer the blocks that the request's steps fill with known tokens.

        Even the step that fills a block may share it, since a layer writes all of its KV before any token attends.
        """
        if self._enable_caching:
            full = min(request.num_computed_tokens + num_scheduled_tokens, request.num_tokens) // BLOCK_SIZE
            for index in range(request.num_cached_blocks, full):
                block, block_hash = request.block_table[index], _block_hash(request, index)
                if self._block_of.setdefault(block_hash, block) == block:
                    self._hash_of[block] = block_hash
            request.num_cached_blocks = max(full, request.num_cached_blocks)

    def overlap(self, blocks: range) -> range:
        """Those of the pool's blocks that the KV cache may use."""
        return range(blocks.start, min(blocks.stop, self.num_blocks))

    def lend(self, blocks: range, running: Iterable[Request]) -> None:
        """Give up a run of blocks, no more than are free. Those in use are copied elsewhere."""
        if not (blocks := self.overlap(blocks)):
            return
        self._num_lent_blocks += len(blocks)
        self._empty = [block for block in self._empty if block not in blocks]
        for block in self._evictable.keys() & blocks:
            self._evict(block)
        moves = {block: self._take_block() for block in blocks if self._ref_counts[block]}
        for old, new in moves.items():
            self._ref_counts[new], self._ref_counts[old] = self._ref_counts[old], 0
            if block_hash := self._hash_of.pop(old, None):
                self._hash_of[new], self._block_of[block_hash] = block_hash, new
        if moves:
            self._send(CopyBlocks(moves))
            for request in running:
                request.block_table = [moves.get(block, block) for block in request.block_table]

    def take_back(self, blocks: range) -> None:
        """They will be used last, since another adapter may soon want them."""
        self._num_lent_blocks -= len(blocks := self.overlap(blocks))
        self._empty[:0] = reversed(blocks)

    def free(self, request: Request) -> None:
        self.cache_blocks(request)
        if self._by_prompt.get(request.prompt_hash) is request:
            del self._by_prompt[request.prompt_hash]
        for block in reversed(request.block_table):  # a prefix outlives what follows it
            self._unref(block)
        request.block_table = []

    def _prompt_hash(self, request: Request) -> bytes:
        """Empty unless the request could take all of its prompt but the last token from a twin."""
        full, tail = divmod(request.num_prompt_tokens - 1, BLOCK_SIZE)
        begun = request.num_tokens > request.num_prompt_tokens
        if not self._enable_caching or tail < _MIN_COPIED_TOKENS or begun or request.num_prompt_logprobs:
            return b""
        if not request.prompt_hash:
            request.prompt_hash = _hash(request, full, request.token_ids[full * BLOCK_SIZE : request.num_prompt_tokens])
        return request.prompt_hash

    def _deduplicate(self, request: Request) -> None:
        """A prompt's last token always runs, so equal prompts each fill a last block of their own. One is enough."""
        index = request.num_prompt_tokens // BLOCK_SIZE - 1
        if index == len(request.block_table) - 1 and index < request.num_cached_blocks:
            own = request.block_table[index]
            if (shared := self._block_of.get(_block_hash(request, index), own)) != own:
                self._ref(shared)
                self._unref(own)
                request.block_table[index] = shared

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
        block = self._empty.pop() if self._empty else self._evict(next(iter(self._evictable)))
        self._ref_counts[block] = 1
        return block

    def _evict(self, block: int) -> int:
        del self._evictable[block], self._block_of[self._hash_of.pop(block)]
        return block

    def _ref(self, block: int) -> None:
        self._evictable.pop(block, None)
        self._ref_counts[block] += 1

    def _unref(self, block: int) -> None:
        self._ref_counts[block] -= 1
        if block not in self._hash_of:
            self._empty.append(block)
        elif not self._ref_counts[block]:
            self._evictable[block] = None


def _block_hash(request: Request, index: int) -> bytes:
    hashes = request.block_hashes
    while len(hashes) <= index:
        start = len(hashes) * BLOCK_SIZE
        hashes.append(_hash(request, len(hashes), request.token_ids[start : start + BLOCK_SIZE]))
    return hashes[index]


def _hash(request: Request, index: int, token_ids: list[int]) -> bytes:
    """Of these tokens, after the request's first `index` blocks."""
    parent = (
        _block_hash(request, index - 1) if index else (request.adapter.number if request.adapter else 0).to_bytes(32)
    )
    return hashlib.blake2b(parent + array("i", token_ids).tobytes(), digest_size=32).digest()
