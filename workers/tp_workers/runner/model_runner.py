"""One rank's shard of a language model, ready to run steps."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from tp_plugins.batch import PAGE, Sequences
from tp_plugins.errors import ConfigError
from tp_plugins.fp8_gemm import has_fp8
from tp_plugins.launcher import compiling
from tp_plugins.metadata import Planner
from tp_plugins.tensors import dtype_of
from tp_workers import backends
from tp_workers.adapters import AdapterStore
from tp_workers.ir.graph import Shard
from tp_workers.protocol.messages import Build, Memory, Step
from tp_workers.runner import memory
from tp_workers.runner.cuda_graphs import Graphs, decode_capacities
from tp_workers.runner.lm_head import Head, HeadPrograms, Picks
from tp_workers.runner.long_steps import LongSteps
from tp_workers.weights.loaders import Context


def load_weights(shard: Shard, context: Context, progress: Callable[[int], None]) -> dict[str, Tensor]:
    stored = {}
    for name, recipe in shard.weights.items():
        tensors = recipe.load(context)
        stored.update({f"{name}:{role}": tensor for role, tensor in tensors.items()})
        progress(sum(tensor.nbytes for tensor in tensors.values()))
    return stored


class Model:
    """Runs the networks `body`, `head` and `adapted_head`. The head is the shard's last site."""

    def __init__(self, build: Build, rank: int, context: Context, progress: Callable[[int], None]) -> None:
        shard, device = build.shard, context.device
        assert shard.cache is not None
        self._build, self._cache, self._device = build, shard.cache, device
        if dtype_of(shard.cache.dtype).itemsize == 1 and not has_fp8(device):
            raise ConfigError(f"kv_cache_dtype=fp8 needs FP8, which {torch.cuda.get_device_name(device)} lacks")
        memory.require(device, build.memory_share, shard.weight_bytes)
        self._stored = load_weights(shard, context, progress)
        self._make_cache(1)
        self.adapters = AdapterStore(build, self._stored, context)
        self._planner = Planner(build.limits, self.adapters.table)
        program = functools.partial(backends.build, build.engine, stored=self._stored, context=context)
        self._body, plain, adapted = (program(shard.networks[name]) for name in ("body", "head", "adapted_head"))
        self._long: LongSteps | None = None
        if not backends.builds_ahead(build.engine):
            capacities = decode_capacities(self._planner, build.limits)
            self._long = LongSteps(shard.networks["body"], program, self._planner, capacities)
        everyone = context.communicators[tuple(range(len(build.vocabulary)))]
        programs = HeadPrograms(plain, adapted)
        self._head = Head(programs, self._planner, everyone, build.vocabulary, rank)
        self._graphs = Graphs(self._body, self._planner, build.limits) if device.type == "cuda" else None

    def blocks_that_fit(self) -> int:
        """On a GPU this compiles the kernels and runs the largest step, whose memory then stays reserved."""
        if self._graphs:
            with compiling(self._planner.launcher) as compiler:
                self._head.compile(compiler, self._graphs.compile(compiler, self._long.fronts if self._long else ()))
            torch.cuda.empty_cache()
            self._head.warm_up(self._graphs.run_largest())
            self.adapters.warm_up()
        room = memory.room(self._device, self._build.memory_share) - self._build.adapter_bytes
        return max(0, room if self._graphs else room // 2) // self._block_bytes

    def allocate(self, blocks: int) -> Memory:
        self._make_cache(blocks)
        if self._graphs:
            self._graphs.capture()
        return Memory(self._build.shard.weight_bytes, blocks * self._block_bytes, memory.held(self._device))

    def step(self, step: Step) -> Picks:
        return self._head(step, self._hidden(step.sequences, step.rows))

    def _hidden(self, sequences: Sequences, rows: list[int]) -> Tensor:
        if self._graphs and (hidden := self._graphs.replay(sequences)) is not None:
            return hidden
        if self._long and len(sequences.tokens) > len(sequences.counts):
            return self._long(sequences, rows)
        batch = self._planner.plan(sequences)
        return self._body(batch, batch.tokens)[0]

    @property
    def _block_bytes(self) -> int:
        cache = self._cache
        return len(cache.names) * cache.kv_heads * PAGE * cache.head_dim * dtype_of(cache.dtype).itemsize

    def _make_cache(self, blocks: int) -> None:
        cache = self._cache
        shape = (len(cache.names), blocks, cache.kv_heads, PAGE, cache.head_dim)
        whole = torch.empty(shape, dtype=dtype_of(cache.dtype), device=self._device)
        self._stored.update(zip(cache.names, whole, strict=True))
