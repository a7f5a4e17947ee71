"""Which part of each tensor a rank owns. Parts may be uneven."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from tp_plugins.errors import ConfigError
from tp_workers.weights.sources import Range


def split(size: int, parts: int) -> tuple[Range, ...]:
    """Nearly equal ranges, the larger first. Their edges fall on the coarsest grid that costs little balance."""
    if size < parts:
        raise ConfigError(f"a dimension of {size} cannot be split over {parts} ranks")
    grain = next((grain for grain in (128, 64, 16, 8) if size >= 8 * grain * parts), 1)
    each, larger = divmod(-(-size // grain), parts)
    edges = [min(size, grain * (each * part + min(part, larger))) for part in range(parts + 1)]
    return tuple(itertools.starmap(Range, itertools.pairwise(edges)))


@dataclass(frozen=True)
class Heads:
    queries: Range
    keys: Range


def split_heads(heads: int, kv_heads: int, ranks: int) -> tuple[Heads, ...]:
    """Whole KV groups while there are enough. With more ranks, each takes some queries of a group and its KV head."""
    if ranks > heads:
        raise ConfigError(f"tensor_parallel_size is {ranks}, but the model has only {heads} query heads")
    group = heads // kv_heads
    if ranks <= kv_heads:
        return tuple(Heads(keys.scaled(group), keys) for keys in split(kv_heads, ranks))
    return tuple(
        Heads(Range(key * group + queries.start, key * group + queries.stop), Range(key, key + 1))
        for key, sharers in enumerate(split(ranks, kv_heads))
        for queries in split(group, len(sharers))
    )
