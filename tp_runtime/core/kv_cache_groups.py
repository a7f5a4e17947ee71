"""A manager for each kind of cache group. Each keeps one of a request's block tables, and counts in its entries."""

from __future__ import annotations

from dataclasses import dataclass, field

from tp_plugins.batch import BLOCK_SIZE, first_visible_block
from tp_plugins.cache import CacheGroup
from tp_runtime.core.kv_cache_blocks import BlockPool, block_hash
from tp_runtime.core.request import Request

SAVE_INTERVAL = 4096  # tokens of a long prefill between saved states


class GroupManager:
    """Each block of an entry is cached under a key of its own, so the pool need not know of entries."""

    def __init__(self, pool: BlockPool, number: int, group: CacheGroup) -> None:
        self._pool, self._number, self._width = pool, number, group.width
        self._tags = [f"{number} {part}".encode() for part in range(group.width)]

    def table(self, request: Request) -> list[int]:
        return request.block_tables[self._number]

    def _keys(self, request: Request, index: int) -> list[bytes]:
        prefix = block_hash(request, index)
        return [prefix + tag for tag in self._tags]

    def _is_cached(self, request: Request, index: int) -> bool:
        return all(map(self._pool.block_of.__contains__, self._keys(request, index)))

    def _cached_blocks(self, request: Request, entries: range) -> list[int]:
        block_of = self._pool.block_of
        return [block_of[request.block_hashes[index] + tag] for index in entries for tag in self._tags]


class AttentionManager(GroupManager):
    """A full-attention group takes a prompt's blocks at admission. A sliding one holds its window and one step's."""

    def __init__(self, pool: BlockPool, number: int, group: CacheGroup, step_tokens: int) -> None:
        super().__init__(pool, number, group)
        self.window, self._step_tokens = group.window, step_tokens
        self._first: dict[Request, int] = {}  # the entry that each table begins with

    def longest_hit(self, request: Request, limit: int) -> int:
        """The most blocks, up to `limit`, that the request could skip."""
        if not self.window:
            return next((index for index in range(limit) if not self._is_cached(request, index)), limit)
        for index in reversed(range(limit)):
            if index < first_visible_block(limit * BLOCK_SIZE, self.window):
                break
            if not self._is_cached(request, index):
                limit = index
        return limit

    def hit_blocks(self, request: Request, hit: int) -> list[int]:
        return self._cached_blocks(request, range(first_visible_block(hit * BLOCK_SIZE, self.window), hit))

    def num_new_blocks(self, request: Request, hit: int) -> int:
        """That a waiting request takes when it is admitted."""
        tokens = request.num_new_tokens - hit * BLOCK_SIZE
        return self._width * -(-(min(tokens, self._step_tokens) if self.window else tokens) // BLOCK_SIZE)

    def admit(self, request: Request, hit: int) -> None:
        self._first[request] = first_visible_block(hit * BLOCK_SIZE, self.window)

    def entry(self, request: Request, index: int) -> list[int]:
        """Empty if it has been freed."""
        at = (index - self._first[request]) * self._width
        return self.table(request)[at : at + self._width] if at >= 0 else []

    def cache_blocks(self, request: Request, entries: range) -> None:
        table, at = self.table(request), (entries.start - self._first[request]) * self._width
        for index in entries:
            prefix = block_hash(request, index)
            for tag in self._tags:
                self._pool.cache(prefix + tag, table[at])
                at += 1

    def deduplicate(self, request: Request, index: int) -> None:
        """Exchange the blocks of an entry for those that the prefix cache has."""
        table, first = self.table(request), (index - self._first[request]) * self._width
        for at, key in enumerate(self._keys(request, index) if first >= 0 else (), first):
            if (shared := self._pool.block_of.get(key, table[at])) != table[at]:
                self._pool.ref([shared])
                self._pool.unref([table[at]])
                table[at] = shared

    def trim(self, request: Request) -> None:
        """Free the blocks behind the window. They stay in the prefix cache."""
        first = first_visible_block(request.num_computed_tokens, self.window)
        if count := (first - self._first[request]) * self._width:
            table, self._first[request] = self.table(request), first
            self._pool.unref(table[:count])
            del table[:count]

    def num_missing_blocks(self, request: Request, end: int) -> int:
        """For the tokens before position `end`."""
        wanted = (-(-end // BLOCK_SIZE) - self._first[request]) * self._width
        return max(0, wanted - len(self.table(request)))

    def next_change(self, request: Request) -> int:
        """The first position whose token cannot run with the table as it is."""
        first = self._first[request]
        full = (first + len(self.table(request)) // self._width) * BLOCK_SIZE
        return min(full, (first + 1) * BLOCK_SIZE + self.window - 1) if self.window else full

    def forget(self, request: Request) -> None:
        del self._first[request]


@dataclass
class _Saves:
    read_at: int  # the position of the last saved state that the request started from, or 0
    planned: dict[int, bytes] = field(default_factory=dict)  # the hash at each position where its prefill will save
    latest: list[bytes] = field(default_factory=list)  # the keys of the state that it last saved while decoding


class StateManager(GroupManager):
    """A request holds one state. To save it, a step ends at a block boundary, and the next writes to a new entry.

    Nothing is copied. But a state is as large as the KV of many blocks, so only those likely to be hit are saved:

    - at a prompt's last boundary, for the same prompt or a longer one;
    - where a prompt leaves a prefix whose KV was cached with no state, for the next that shares it;
    - every SAVE_INTERVAL of a long prefill;
    - at the latest boundary while decoding, for the next turn of a chat, or to resume after preemption.
    """

    def __init__(self, pool: BlockPool, number: int, group: CacheGroup, enable_caching: bool) -> None:
        super().__init__(pool, number, group)
        self._enable_caching = enable_caching
        self._saves: dict[Request, _Saves] = {}
        self._promised: dict[bytes, Request] = {}  # by hash, the planned saves

    def longest_hit(self, request: Request, limit: int) -> int:
        return next((hit for hit in range(limit, 0, -1) if self._is_cached(request, hit - 1)), 0)

    def hit_blocks(self, request: Request, hit: int) -> list[int]:
        return self._cached_blocks(request, range(max(hit - 1, 0), hit))

    def num_new_blocks(self, request: Request, hit: int) -> int:
        return self._width

    def awaits(self, request: Request, limit: int) -> bool:
        """Whether a running request is about to save a state that would lengthen this one's hit."""
        for index in reversed(range(limit if self._promised else 0)):
            if block_hash(request, index) in self._promised:
                return True
            if self._is_cached(request, index):
                break
        return False

    def admit(self, request: Request, hit: int, kv_hit: int) -> None:
        self._saves[request] = _Saves(hit * BLOCK_SIZE)
        for blocks in (kv_hit, (request.num_new_tokens - 1) // BLOCK_SIZE):
            if self._enable_caching and blocks > hit:
                self._plan(request, blocks * BLOCK_SIZE)

    def step_end(self, request: Request, end: int) -> int:
        """Where a step that could run up to position `end` should stop."""
        start = request.num_computed_tokens
        end = min([end, *(position for position in self._saves[request].planned if position > start)])
        if self._enable_caching and end // SAVE_INTERVAL > start // SAVE_INTERVAL and end < request.num_tokens:
            self._plan(request, end := end // BLOCK_SIZE * BLOCK_SIZE)
        return end

    def trim(self, request: Request) -> None:
        """Let go of the saved state that an earlier step started from."""
        if request.num_computed_tokens > self._saves[request].read_at:
            table = self.table(request)
            self._pool.unref(table[: -self._width])
            del table[: -self._width]

    def save(self, request: Request, reserved: int) -> None:
        """Offer the state that the last step left, if it is wanted and `reserved` blocks stay free."""
        position, saves = request.num_computed_tokens, self._saves[request]
        if position % BLOCK_SIZE or position == saves.read_at or not self._enable_caching:
            return
        if planned := saves.planned.pop(position, b""):
            self._withdraw(request, planned)
        wanted = planned or request.num_prompt_tokens <= position <= request.num_tokens
        index, table = position // BLOCK_SIZE - 1, self.table(request)
        if not wanted or self._is_cached(request, index) or self._pool.num_free_blocks < self._width + reserved:
            return
        keys = self._keys(request, index)
        if not planned:
            for key in saves.latest:
                self._pool.discard(key)
            saves.latest = keys
        for key, block in zip(keys, table, strict=True):
            self._pool.cache(key, block)
        table += self._pool.take(self._width)
        saves.read_at = position

    def next_change(self, request: Request) -> int:
        position = request.num_computed_tokens
        reads_saved = len(self.table(request)) > self._width
        return position + 1 if reads_saved else (position // BLOCK_SIZE + 1) * BLOCK_SIZE

    def forget(self, request: Request) -> None:
        for planned in self._saves.pop(request).planned.values():
            self._withdraw(request, planned)

    def _plan(self, request: Request, position: int) -> None:
        planned = self._saves[request].planned[position] = block_hash(request, position // BLOCK_SIZE - 1)
        self._promised.setdefault(planned, request)

    def _withdraw(self, request: Request, planned: bytes) -> None:
        if self._promised.get(planned) is request:
            del self._promised[planned]
