"""The work list of decode attention. Long contexts are split, and a shared prefix is read once for several sequences.

An item gives a partial result for each of its members. A sequence's partials are neighbours, and are merged at the end.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tp_plugins.batch import BLOCK_SIZE

MAX_SPLITS = 32
MAX_MEMBERS = 4
# An item's fields. It takes its split of the KV blocks from BEGIN to END, less those behind the window at LENGTH.
LENGTH, TABLE, BEGIN, END, SPLIT, SPLITS, NUM_MEMBERS, MEMBERS = range(8)
# The fields of each member follow.
ROW, POSITION, PARTIAL, FIRST_PARTIAL, NUM_PARTIALS, MEMBER_FIELDS = range(6)
ITEM_FIELDS = 32
_MIN_SHARED_BLOCKS = 2


class _Cascade(NamedTuple):
    members: list[int]
    num_blocks: int  # that they share


def max_members(queries_per_kv_head: int) -> int:
    """As many as fill the 16 rows that a tensor core takes in any case."""
    return max(1, min(MAX_MEMBERS, 16 >> (queries_per_kv_head - 1).bit_length()))


def max_items(sequences: int, wave: int, members: int) -> int:
    cascades = -(-sequences // members) if min(sequences, members) > 1 else 0
    return min(sequences + cascades + wave, (sequences + cascades) * MAX_SPLITS)


def decode_items(
    rows: NDArray, lengths: NDArray, offsets: NDArray, block_tables: Sequence[list[int]], wave: int,
    members: int,
) -> NDArray[np.int32]:  # fmt: skip
    """`wave` items run at once. Those of cascades come first, so that a sequence's own item usually merges.

    Where they take more than a wave, the longest go first, so that the last to start end soon.
    """
    cascades = _cascades(block_tables, lengths, members)
    begins = np.zeros(len(rows), np.int64)
    for cascade in cascades:
        begins[cascade.members] = cascade.num_blocks
    own = lengths - begins * BLOCK_SIZE
    span = _span(own.tolist() + [BLOCK_SIZE * cascade.num_blocks for cascade in cascades], wave)
    splits = np.minimum(-(-own // span), MAX_SPLITS)
    shared_splits = np.minimum(-(-begins * BLOCK_SIZE // span), MAX_SPLITS)
    num_partials = splits + shared_splits
    first_partials = num_partials.cumsum() - num_partials
    member = np.array([rows, lengths - 1, first_partials, first_partials, num_partials]).T

    items = np.zeros((len(cascades) + len(rows), ITEM_FIELDS), np.int32)
    for item, (indices, num_blocks) in zip(items, cascades, strict=False):
        first = indices[0]
        item[:MEMBERS] = lengths[indices].min(), offsets[first], 0, num_blocks, 0, shared_splits[first], len(indices)
        item[MEMBERS : MEMBERS + len(indices) * MEMBER_FIELDS] = member[indices].ravel()
    alone = items[len(cascades) :]
    alone[:, LENGTH], alone[:, TABLE], alone[:, BEGIN] = lengths, offsets, begins
    alone[:, END], alone[:, SPLITS], alone[:, NUM_MEMBERS] = -(-lengths // BLOCK_SIZE), splits, 1
    alone[:, MEMBERS : MEMBERS + MEMBER_FIELDS] = member
    alone[:, MEMBERS + PARTIAL] += shared_splits
    if items[:, SPLITS].sum() > wave:
        alone[:] = alone[np.argsort(-own // splits, kind="stable")]

    counts = items[:, SPLITS]
    items = items.repeat(counts, axis=0)
    items[:, SPLIT] = np.arange(len(items)) - (counts.cumsum() - counts).repeat(counts)
    items[:, MEMBERS + PARTIAL :: MEMBER_FIELDS] += items[:, SPLIT, None]
    return items


def _span(sizes: list[int], wave: int) -> int:
    """The most tokens for an item: near an even share of one wave, or twice that if sequences fill two anyway."""
    total = sum(sizes)
    for eighths in range(8, 11) if len(sizes) < 2 * wave else [16]:
        span = max(BLOCK_SIZE, -(-total * eighths // (8 * wave)))
        if sum(-(-size // span) for size in sizes if 4 * size > span) <= wave:  # short items soon make room
            break
    return span


def _cascades(block_tables: Sequence[list[int]], lengths: NDArray, members: int) -> list[_Cascade]:
    """Sorting by block table puts sequences with the longest common prefixes side by side."""
    key = _MIN_SHARED_BLOCKS - 1
    long_enough = [index for index, table in enumerate(block_tables) if len(table) > _MIN_SHARED_BLOCKS]
    if members < 2 or len({block_tables[index][key] for index in long_enough}) == len(long_enough):
        return []
    cascades = []
    ordered = sorted(long_enough, key=block_tables.__getitem__)
    for _, sharers in itertools.groupby(ordered, lambda index: block_tables[index][: key + 1]):
        while len(group := list(itertools.islice(sharers, members))) > 1:
            first, last = block_tables[group[0]], block_tables[group[-1]]
            common = next((at for at, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))
            cascades.append(_Cascade(group, min(common, (int(lengths[group].min()) - 1) // BLOCK_SIZE)))
    cascades.sort(key=lambda cascade: (1 - len(cascade.members)) * cascade.num_blocks)
    return [cascade for cascade in cascades[: -(-len(block_tables) // members)] if cascade.num_blocks]
