"""Replays a program from CUDA graphs: one for each size of batch and each rank limit of the adapter kernels."""

from __future__ import annotations

import bisect
import dataclasses
import itertools

import torch
from torch import Tensor

from tp_plugins.batch import PREFIX_TILE, ForwardBatch, Sequences
from tp_plugins.cache import make_block_tables
from tp_plugins.metadata import Capacity, Limits, MetadataBuilder
from tp_workers.backends import Program

_DECODE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)
# Python takes about as long to launch a step's kernels as an H100 takes to run 2,500 tokens of an 8B model.
_MIXED_SIZES = (16, 32, 64, 128, 192, 256, 384, 512, 640, 768, 896, 1024, 1280, 1536, 1792, 2048, 2304, 2560)
_LONG_CONTEXT = 8192  # tokens, from which cuDNN's attention gains more than a graph, which cannot hold it


def dummy_batch(metadata_builder: MetadataBuilder, capacity: Capacity) -> ForwardBatch:
    """One token, padded to the capacity. Running it writes to the pool's first blocks."""
    block_tables = make_block_tables(metadata_builder.limits.groups, [0], [1], 1)
    return metadata_builder.build(Sequences([0], [1], [0], [0], block_tables), capacity)


def decode_capacities(metadata_builder: MetadataBuilder, limits: Limits) -> list[Capacity]:
    sizes = sorted({min(size, limits.sequences) for size in _DECODE_SIZES})
    return [metadata_builder.capacity(size, prefill=False) for size in sizes]


def _extends_long_context(sequences: Sequences) -> bool:
    if len(sequences.tokens) < PREFIX_TILE:
        return False
    chunks = zip(sequences.query_lens, sequences.num_computed_tokens, strict=True)
    return any(count >= PREFIX_TILE // 2 and context >= _LONG_CONTEXT for count, context in chunks)


class CudaGraphRunner:
    """Runs a program that takes the batch's tokens and gives one output. The output lasts until the next run."""

    def __init__(self, program: Program, metadata_builder: MetadataBuilder, limits: Limits) -> None:
        self._program, self._metadata_builder = program, metadata_builder
        mixed = sorted({min(size, limits.tokens) for size in _MIXED_SIZES})
        self._decode = decode_capacities(metadata_builder, limits)
        self._mixed = [metadata_builder.capacity(size, prefill=True) for size in mixed]
        self.capacities = sorted({*self._decode, *self._mixed}, key=dataclasses.astuple, reverse=True)
        self.largest_step = metadata_builder.capacity(limits.tokens, prefill=True)  # which may be past every graph
        self._graphs: dict[tuple[Capacity, int], tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def capture(self) -> None:
        """Record the graphs, the largest first so that the others fit in its memory. The stream must be our own.

        The graphs with prefill copy their output into the first one's, since together theirs would take too much.
        """
        pool, shared = torch.cuda.graph_pool_handle(), None
        rank_limits = self._metadata_builder.adapters.possible_rank_limits[::-1]
        for capacity, rank_limit in itertools.product(self.capacities, rank_limits):
            batch = dataclasses.replace(dummy_batch(self._metadata_builder, capacity), rank_limit=rank_limit)
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            (output,) = self._program(batch, batch.tokens)
            if capacity.prefills:
                if shared is None:
                    shared = output
                else:
                    output = shared[: len(output)].copy_(output)
            graph.capture_end()
            self._graphs[capacity, rank_limit] = graph, output

    def clear(self) -> None:
        self._graphs.clear()

    def prepare(self, sequences: Sequences) -> tuple[torch.cuda.CUDAGraph, Tensor] | None:
        """The graph that runs this batch next, and its output. None for a batch that should run without one."""
        tokens = len(sequences.tokens)
        capacities = self._mixed if tokens > len(sequences.query_lens) else self._decode
        index = bisect.bisect_left(capacities, tokens, key=lambda capacity: capacity.tokens)
        if index == len(capacities) or _extends_long_context(sequences):
            return None
        batch = self._metadata_builder.build(sequences, capacities[index])
        return self._graphs[capacities[index], batch.rank_limit]
