"""Replays a program from CUDA graphs, one for each size of batch."""

from __future__ import annotations

import bisect
import dataclasses
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from tp_plugins.batch import Batch, Sequences
from tp_plugins.planning import Capacity, Limits, Planner
from tp_workers.engines import Program

# Past the last size, a step's kernels take longer than launching them does.
_SIZES = {
    False: (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512),
    True: (16, 32, 64, 128, 192, 256, 384, 512, 640, 768, 896, 1024, 1280, 1536),
}
_ONE_TOKEN = Sequences([0], [1], [0], [0], [[0]])


class Graphs:
    """Runs a program that takes the batch's tokens and gives one output. The output lasts until the next run."""

    def __init__(self, program: Program, planner: Planner, limits: Limits) -> None:
        self._program, self._planner, self._limits = program, planner, limits
        self._capacities = {
            prefill: [planner.capacity(size, prefill) for size in _up_to(sizes, most)]
            for prefill, sizes, most in ((False, _SIZES[False], limits.sequences), (True, _SIZES[True], limits.tokens))
        }
        self._graphs: dict[Capacity, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def compile(self) -> None:
        """Compile every kernel that any batch can need, on several cores."""
        from triton import AsyncCompileMode

        with ThreadPoolExecutor(min(16, len(os.sched_getaffinity(0)))) as pool, AsyncCompileMode(pool):
            for batch in self._batches():
                launcher = dataclasses.replace(batch.launcher, compile_only=True)
                self._program(dataclasses.replace(batch, launcher=launcher), batch.tokens)

    def run_largest(self) -> Tensor:
        """A batch that needs as much memory as any. Like `capture`, it writes to block 0 of the cache."""
        batch = self._planner.plan(_ONE_TOKEN, self._planner.capacity(self._limits.tokens, prefill=True))
        return self._program(batch, batch.tokens)[0]

    def capture(self) -> None:
        """Record the graphs, the largest first so that the others fit in its memory. The stream must be our own."""
        pool = torch.cuda.graph_pool_handle()
        for capacity in sorted({*self._capacities[False], *self._capacities[True]}, key=dataclasses.astuple)[::-1]:
            batch = self._planner.plan(_ONE_TOKEN, capacity)
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            (output,) = self._program(batch, batch.tokens)
            graph.capture_end()
            self._graphs[capacity] = graph, output

    def __call__(self, sequences: Sequences) -> Tensor:
        tokens = len(sequences.tokens)
        capacities = self._capacities[tokens > len(sequences.counts)]
        index = bisect.bisect_left(capacities, tokens, key=lambda capacity: capacity.tokens)
        if index == len(capacities):
            batch = self._planner.plan(sequences)
            return self._program(batch, batch.tokens)[0]
        self._planner.plan(sequences, capacities[index])
        graph, output = self._graphs[capacities[index]]
        graph.replay()
        return output

    def _batches(self) -> Iterator[Batch]:
        largest = self._planner.capacity(self._limits.tokens, prefill=True)
        for capacity in (*self._capacities[False], *self._capacities[True], largest):
            yield self._planner.plan(_ONE_TOKEN, capacity)


def _up_to(sizes: tuple[int, ...], most: int) -> list[int]:
    return sorted({min(size, most) for size in sizes})
