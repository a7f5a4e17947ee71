"""The work lists of recurrent layers. An item names its sequence, by which it finds its row of `batch.states`."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

CHUNK = 64  # tokens


def max_items(tokens: int, sequences: int, prefill: bool) -> dict[str, tuple[int, ...]]:
    """Each list's shape, with room for any such batch; without `prefill`, one token a sequence."""
    runs = min(tokens // 2, sequences) if prefill else 0
    return {"steps": (sequences, 4), "runs": (runs, 4), "chunks": (runs + tokens // CHUNK if prefill else 0, 4)}


def state_items(firsts: NDArray, counts: NDArray) -> dict[str, NDArray[np.int32]]:
    """From each sequence's first row and its number of rows.

    steps: row, 1, sequence, unused; for each sequence with one token
    runs: first row, rows, sequence, first chunk; for each of the others
    chunks: first row, rows, sequence, the sequence's rows before it
    """
    items = np.array([firsts, counts, np.arange(len(counts)), np.zeros_like(counts)], np.int32).T
    runs, chunks = items[counts > 1], list[tuple[int, ...]]()
    for index, (first, count, sequence, _) in enumerate(runs.tolist()):
        runs[index, 3] = len(chunks)
        chunks += [(first + done, min(CHUNK, count - done), sequence, done) for done in range(0, count, CHUNK)]
    return {"steps": items[counts == 1], "runs": runs, "chunks": np.array(chunks, np.int32).reshape(-1, 4)}
