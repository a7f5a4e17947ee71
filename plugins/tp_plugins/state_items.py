"""The work lists of recurrent layers.

An item is: its first row, the sequence's rows in this step from there on, the sequence, and the sequence's rows before.
By the sequence it finds its row of `batch.states`.

    steps    an item for each sequence with one token
    runs     one for each of the others, the longest first
    chunks   one for each CHUNK tokens of a run

Unless they are empty, `runs` and `chunks` begin with an item that holds only the number of items.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

CHUNK = 64  # tokens


def max_items(tokens: int, sequences: int, prefill: bool) -> dict[str, tuple[int, ...]]:
    """Each list's shape, with room for any such batch; without `prefill`, one token a sequence."""
    runs = 1 + min(tokens // 2, sequences) if prefill else 0
    return {"steps": (sequences, 4), "runs": (runs, 4), "chunks": (runs + tokens // CHUNK if prefill else 0, 4)}


def state_items(firsts: NDArray, counts: NDArray) -> dict[str, NDArray[np.int32]]:
    """From each sequence's first row and its number of rows."""
    items = np.array([firsts, counts, np.arange(len(counts)), np.zeros_like(counts)], np.int32).T
    runs = sorted(items[counts > 1].tolist(), key=lambda item: -item[1])
    chunks = [
        [first + done, count - done, sequence, done]
        for first, count, sequence, _ in runs
        for done in range(0, count, CHUNK)
    ]
    return {"steps": items[counts == 1], "runs": _counted(runs), "chunks": _counted(chunks)}


def _counted(items: list[list[int]]) -> NDArray[np.int32]:
    return np.array([[len(items), 0, 0, 0], *items] if items else [], np.int32).reshape(-1, 4)
