"""Gives requests the blocks of every cache group, from one pool that adapters borrow from too."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from tp_plugins.batch import BLOCK_SIZE
from tp_plugins.cache import StateSpec, blocks_per_entry
from tp_plugins.metadata import Limits
from tp_runtime.core.kv_cache_blocks import BlockPool, hash_tokens
from tp_runtime.core.kv_cache_groups import AttentionManager, StateManager
from tp_runtime.core.request import Request
from tp_workers.protocol.messages import CopyBlocks

_MIN_COPIED_TOKENS = 16  # of a prompt's last block; fewer are computed again


class KVCacheManager:
    """A `watermark` is a number of requests that must still be able to grow by BLOCK_SIZE tokens."""

    def __init__(
        self, num_blocks: int, enable_caching: bool, send: Callable[[CopyBlocks], None], limits: Limits
    ) -> None:
        self.num_blocks, self._enable_caching, self._send = num_blocks, enable_caching, send
        self.num_hit_tokens = self._num_lent_blocks = 0
        pool = self._pool = BlockPool(num_blocks)
        self._managers = [
            StateManager(pool, number, group, enable_caching)
            if isinstance(group.spec, StateSpec)
            else AttentionManager(pool, number, group, limits.tokens)
            for number, group in enumerate(limits.groups)
        ]
        self._attention = [manager for manager in self._managers if isinstance(manager, AttentionManager)]
        self._recurrent = [manager for manager in self._managers if isinstance(manager, StateManager)]
        self._blocks_per_entry = blocks_per_entry(limits.groups)
        self._num_offered: dict[Request, int] = {}  # of each running request's entries, to the prefix cache
        self._next_change: dict[Request, int] = {}  # the position at which its tables next need work
        self._by_prompt: dict[bytes, Request] = {}  # a running request for each prompt

    @property
    def num_free_blocks(self) -> int:
        return self._pool.num_free_blocks

    @property
    def usage(self) -> float:
        """The share that requests hold, of the blocks that adapters do not."""
        return 1 - self.num_free_blocks / (self.num_blocks - self._num_lent_blocks)

    def num_blocks_held(self, request: Request) -> int:
        return sum(map(len, request.block_tables))

    def blocks_needed(self, request: Request, watermark: int) -> int:
        """The free blocks with which a waiting request is admitted, if it hits no prefix."""
        return sum(one.num_new_blocks(request, 0) for one in self._managers) + watermark * self._blocks_per_entry

    def awaits_twin(self, request: Request) -> bool:
        """Whether another request is prefilling a last block or a state that this one could take a step later."""
        if self._recurrent:
            return any(manager.awaits(request, self._hit_limit(request)) for manager in self._recurrent)
        twin = self._by_prompt.get(self._prompt_hash(request))
        return twin is not None and twin.num_computed_tokens < twin.num_prompt_tokens

    def admit(self, request: Request, watermark: int) -> bool:
        """Give a waiting request its first blocks, if there is room. It skips a cached prefix."""
        hit = kv_hit = _longest_hit(self._attention, request, self._hit_limit(request))
        if self._recurrent:
            hit = _longest_hit(self._managers, request, kv_hit)
        tables = [manager.hit_blocks(request, hit) for manager in self._managers]
        counts = [manager.num_new_blocks(request, hit) for manager in self._managers]
        needed = sum(counts) + sum(map(self._pool.num_unused, tables)) + watermark * self._blocks_per_entry
        if needed > self.num_free_blocks:
            return False
        for table in tables:
            self._pool.ref(table)
        request.block_tables = [table + self._pool.take(count) for table, count in zip(tables, counts, strict=True)]
        for attention in self._attention:
            attention.admit(request, hit)
        for recurrent in self._recurrent:
            recurrent.admit(request, hit, kv_hit)
        request.num_computed_tokens = hit * BLOCK_SIZE
        self._num_offered[request], self._next_change[request] = hit, 0
        if prompt_hash := self._prompt_hash(request):
            self._copy_last_block(self._by_prompt.setdefault(prompt_hash, request), request)
        self.num_hit_tokens += request.num_computed_tokens
        return True

    def extend(self, request: Request, num_tokens: int) -> int:
        """Make room for up to `num_tokens` in the coming step. Gives the number that must then run; 0 for no room."""
        start = request.num_computed_tokens
        if num_tokens == 1 and start < self._next_change[request]:
            return 1
        end = start + num_tokens
        for recurrent in self._recurrent:
            end = recurrent.step_end(request, end)
        self._cache_blocks(request, start)
        if start == request.num_prompt_tokens and start == self._num_offered[request] * BLOCK_SIZE:
            # A prompt's last token always runs, so equal prompts each fill a last block of their own. One is enough.
            for attention in self._attention:
                attention.deduplicate(request, start // BLOCK_SIZE - 1)
        for manager in self._managers:
            manager.trim(request)
        missing = [one.num_missing_blocks(request, end) for one in self._attention]
        if sum(missing) > self.num_free_blocks:
            return 0
        for attention, count in zip(self._attention, missing, strict=True):
            attention.table(request).extend(self._pool.take(count))
        self._cache_blocks(request, end)
        for recurrent in self._recurrent:
            recurrent.save(request, reserved=(len(self._next_change) - 1) * self._blocks_per_entry)
        self._next_change[request] = min(manager.next_change(request) for manager in self._managers)
        return end - start

    def extend_for_draft(self, request: Request, num_tokens: int, watermark: int) -> bool:
        """Make room for so many tokens after a decoding request's next one, if there are blocks to spare."""
        end = request.num_computed_tokens + 1 + num_tokens
        if end <= self._next_change[request]:
            return True
        missing = sum(one.num_missing_blocks(request, end) for one in self._attention)
        if missing and missing + watermark * self._blocks_per_entry > self.num_free_blocks:
            return False
        return bool(self.extend(request, 1 + num_tokens))

    def free(self, request: Request) -> None:
        self._cache_blocks(request, request.num_computed_tokens)
        if self._by_prompt.get(request.prompt_hash) is request:
            del self._by_prompt[request.prompt_hash]
        for manager in self._managers:
            self._pool.unref(reversed(manager.table(request)))  # a prefix outlives what follows it
            manager.forget(request)
        del self._num_offered[request], self._next_change[request]
        request.block_tables = []

    def reset_prefix_cache(self) -> None:
        """No request may be running."""
        for key in list(self._pool.block_of):
            self._pool.discard(key)

    def overlap(self, blocks: range) -> range:
        """Those of the pool's blocks that the KV cache may use."""
        return range(blocks.start, min(blocks.stop, self.num_blocks))

    def lend(self, blocks: range, running: Iterable[Request]) -> None:
        """Give up a run of blocks, no more than are free. Those in use are copied elsewhere."""
        self._num_lent_blocks += len(blocks := self.overlap(blocks))
        if blocks and (moves := self._pool.withdraw(blocks)):
            self._send(CopyBlocks(moves))
            for request in running:
                request.block_tables = [[moves.get(block, block) for block in table] for table in request.block_tables]

    def take_back(self, blocks: range) -> None:
        self._num_lent_blocks -= len(blocks := self.overlap(blocks))
        self._pool.restore(blocks)

    def _hit_limit(self, request: Request) -> int:
        """The last token must run, to give the next. So must each one whose successor still needs a log-probability."""
        scored = request.num_scheduled_prompt_logprobs
        first_needed = scored if scored < request.num_prompt_logprobs else request.num_new_tokens - 1
        return first_needed // BLOCK_SIZE if self._enable_caching else 0

    def _cache_blocks(self, request: Request, end: int) -> None:
        """Offer the KV blocks that known tokens fill, up to position `end`.

        Even the step that fills a block may share it, since a layer writes all of its KV before any token attends.
        """
        if self._enable_caching and (
            entries := range(self._num_offered[request], min(end, request.num_tokens) // BLOCK_SIZE)
        ):
            for manager in self._attention:
                manager.cache_blocks(request, entries)
            self._num_offered[request] = entries.stop

    def _prompt_hash(self, request: Request) -> bytes:
        """Empty unless the request could take all of its prompt but the last token from a twin."""
        full, tail = divmod(request.num_prompt_tokens - 1, BLOCK_SIZE)
        begun = request.num_tokens > request.num_prompt_tokens
        if not self._enable_caching or self._recurrent or tail < _MIN_COPIED_TOKENS:
            return b""
        if begun or request.num_prompt_logprobs:
            return b""
        if not request.prompt_hash:
            last_block = request.token_ids[full * BLOCK_SIZE : request.num_prompt_tokens]
            request.prompt_hash = hash_tokens(request, full, last_block)
        return request.prompt_hash

    def _copy_last_block(self, twin: Request, request: Request) -> None:
        index = (request.num_prompt_tokens - 1) // BLOCK_SIZE
        if request.num_computed_tokens < index * BLOCK_SIZE or twin.num_computed_tokens < twin.num_prompt_tokens:
            return
        sources, targets = (
            [block for one in self._attention for block in one.entry(of, index)] for of in (twin, request)
        )
        if len(sources) == len(targets):  # or else the twin's window has moved on
            self._send(CopyBlocks(dict(zip(sources, targets, strict=True))))
            request.num_computed_tokens = request.num_tokens - 1


def _longest_hit(managers: Sequence[AttentionManager | StateManager], request: Request, limit: int) -> int:
    """A window or a state that is cached at one length may not be at a shorter, so ask until all agree."""
    while True:
        hits = [limit := manager.longest_hit(request, limit) for manager in managers]
        if len(set(hits)) <= 1:
            return limit
