"""The LM head and the greedy choice from CUDA graphs. In a small model's step, Python takes as long as the GPU."""

from __future__ import annotations

import bisect

import torch
from torch import Tensor

from tp_workers.runner.lm_head import LMHead, Logits
from tp_workers.runner.sampler import Sampler

_SIZES = (1, 2, 4, 8, 16, 32, 64)  # each keeps its logits


class HeadGraphs:
    """For a batch's first rows, when no adapter changes the head. `like` is any hidden states."""

    def __init__(self, lm_head: LMHead, sampler: Sampler, like: Tensor) -> None:
        self._hidden = hidden = like.new_zeros(_SIZES[-1], like.shape[1])
        self._graphs: list[tuple[torch.cuda.CUDAGraph, Logits]] = []
        pool = torch.cuda.graph_pool_handle()
        for size in _SIZES:
            sampler.greedy(lm_head.base_logits(hidden[:size]).values)  # a library may not load a kernel in a capture
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            logits = lm_head.base_logits(hidden[:size])
            self._graphs.append((graph, logits._replace(greedy=sampler.greedy(logits.values))))
            graph.capture_end()

    def replay(self, hidden: Tensor, rows: int) -> Logits | None:
        """The result lasts until the next call. None if there are too many rows."""
        if (index := bisect.bisect_left(_SIZES, rows)) == len(_SIZES):
            return None
        graph, logits = self._graphs[index]
        self._hidden[:rows] = hidden[:rows]
        graph.replay()
        if rows == _SIZES[index]:
            return logits
        return logits._replace(values=logits.values[:rows], greedy=tuple(part[:rows] for part in logits.greedy))
