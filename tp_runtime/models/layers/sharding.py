"""Which part of each tensor a rank owns. Parts may be uneven."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from tp_plugins.errors import ConfigError
from tp_workers.weights.sources import Range


def split(size: int, parts: int) -> tuple[Range, ...]:
    """Nearly equal ranges, the larger first. Their edges take the largest alignment that costs little balance."""
    if size < parts:
        raise ConfigError(f"a dimension of {size} cannot be split over {parts} ranks")
    alignment = next((alignment for alignment in (128, 64, 16, 8) if size >= 8 * alignment * parts), 1)
    base, remainder = divmod(-(-size // alignment), parts)
    edges = [min(size, alignment * (base * part + min(part, remainder))) for part in range(parts + 1)]
    return tuple(itertools.starmap(Range, itertools.pairwise(edges)))


@dataclass(frozen=True)
class Heads:
    queries: Range
    keys: Range


def split_heads(heads: int, kv_heads: int, ranks: int) -> tuple[Heads, ...]:
    """A rank gets whole KV heads with their query heads. With more ranks than KV heads, those are replicated."""
    if ranks > heads:
        raise ConfigError(f"tensor_parallel_size is {ranks}, but the model has only {heads} query heads")
    group = heads // kv_heads
    if ranks <= kv_heads:
        return tuple(Heads(keys.scaled(group), keys) for keys in split(kv_heads, ranks))
    return tuple(
        Heads(Range(key * group + queries.start, key * group + queries.stop), Range(key, key + 1))
        for key, replicas in enumerate(split(ranks, kv_heads))
        for queries in split(group, len(replicas))
    )
