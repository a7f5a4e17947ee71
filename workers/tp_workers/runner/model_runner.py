"""One rank's shard of a language model, ready to run steps."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from tp_plugins.batch import BLOCK_SIZE, Sequences
from tp_plugins.errors import ConfigError
from tp_plugins.fp8_gemm import has_fp8
from tp_plugins.launcher import compiling
from tp_plugins.metadata import MetadataBuilder
from tp_plugins.tensors import dtype_of
from tp_workers import backends
from tp_workers.adapters import AdapterStore
from tp_workers.ir.graph import Shard
from tp_workers.protocol.messages import LoadModel, Memory, SchedulerOutput
from tp_workers.runner import memory
from tp_workers.runner.cuda_graphs import CudaGraphRunner, decode_capacities
from tp_workers.runner.lm_head import HeadPrograms, LMHead, SamplerOutput
from tp_workers.runner.long_steps import LongSteps
from tp_workers.weights.loaders import Context


def load_weights(shard: Shard, context: Context, progress: Callable[[int], None]) -> dict[str, Tensor]:
    stored = {}
    for name, loader in shard.weights.items():
        tensors = loader.load(context)
        stored.update({f"{name}:{role}": tensor for role, tensor in tensors.items()})
        progress(sum(tensor.nbytes for tensor in tensors.values()))
    return stored


class ModelRunner:
    """Runs the graphs `body`, `head` and `adapted_head`. The head is the shard's last target."""

    def __init__(self, build: LoadModel, rank: int, context: Context, progress: Callable[[int], None]) -> None:
        shard, device = build.shard, context.device
        assert shard.cache is not None
        self._build, self._cache, self._device = build, shard.cache, device
        if dtype_of(shard.cache.dtype).itemsize == 1 and not has_fp8(device):
            raise ConfigError(f"kv_cache_dtype=fp8 needs FP8, which {torch.cuda.get_device_name(device)} lacks")
        memory.require(device, build.memory_share, shard.weight_bytes)
        self._stored = load_weights(shard, context, progress)
        self._make_cache(1)
        self.adapters = AdapterStore(build, self._stored, context)
        self._metadata_builder = MetadataBuilder(build.limits, self.adapters.table)
        program = functools.partial(backends.build, build.engine, stored=self._stored, context=context)
        self._body, plain, adapted = (program(shard.graphs[name]) for name in ("body", "head", "adapted_head"))
        self._long: LongSteps | None = None
        if not backends.builds_ahead(build.engine):
            capacities = decode_capacities(self._metadata_builder, build.limits)
            self._long = LongSteps(shard.graphs["body"], program, self._metadata_builder, capacities)
        everyone = context.communicators[tuple(range(len(build.vocabulary)))]
        programs = HeadPrograms(plain, adapted)
        self._head = LMHead(programs, self._metadata_builder, everyone, build.vocabulary, rank)
        self._graphs = (
            CudaGraphRunner(self._body, self._metadata_builder, build.limits) if device.type == "cuda" else None
        )

    def profile_num_blocks(self) -> int:
        """On a GPU this compiles the kernels and runs the largest step, whose memory then stays reserved."""
        if self._graphs:
            with compiling(self._metadata_builder.launcher) as compiler:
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

    def step(self, step: SchedulerOutput) -> SamplerOutput:
        return self._head(step, self._hidden(step.sequences, step.logits_indices))

    def _hidden(self, sequences: Sequences, rows: list[int]) -> Tensor:
        if self._graphs and (hidden := self._graphs.replay(sequences)) is not None:
            return hidden
        if self._long and len(sequences.tokens) > len(sequences.query_lens):
            return self._long(sequences, rows)
        batch = self._metadata_builder.build(sequences)
        return self._body(batch, batch.tokens)[0]

    @property
    def _block_bytes(self) -> int:
        cache = self._cache
        return len(cache.names) * cache.kv_heads * BLOCK_SIZE * cache.head_dim * dtype_of(cache.dtype).itemsize

    def _make_cache(self, blocks: int) -> None:
        cache = self._cache
        shape = (len(cache.names), blocks, cache.kv_heads, BLOCK_SIZE, cache.head_dim)
        whole = torch.empty(shape, dtype=dtype_of(cache.dtype), device=self._device)
        self._stored.update(zip(cache.names, whole, strict=True))
