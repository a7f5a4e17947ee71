"""One rank's shard of a language model, ready to run steps."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tp_plugins.adapter_table import GENERAL
from tp_plugins.batch import PREFIX_TILE
from tp_plugins.cache import blocks_per_sequence
from tp_plugins.errors import ConfigError
from tp_plugins.fp8_gemm import has_fp8
from tp_plugins.metadata import Capacity, MetadataBuilder
from tp_plugins.tensors import dtype_of
from tp_workers import backends
from tp_workers.adapters import AdapterStore
from tp_workers.ir.graph import Graph, Shard
from tp_workers.protocol.draft_lookup import DraftLookup, looked_up
from tp_workers.protocol.messages import (
    MAX_LOGITS_ROWS,
    Forward,
    InitializeCache,
    LoadModel,
    Memory,
    MemoryReport,
    ModelLoaded,
)
from tp_workers.protocol.sampling_messages import Sample
from tp_workers.runner import memory
from tp_workers.runner.cache_pool import CachePool
from tp_workers.runner.cuda_graphs import CudaGraphRunner, decode_capacities, dummy_batch
from tp_workers.runner.head_graphs import HeadGraphs
from tp_workers.runner.kernel_check import Comparison, KernelCheck
from tp_workers.runner.lm_head import LMHead, Logits
from tp_workers.runner.long_steps import LongSteps
from tp_workers.runner.sampler import Sampler, SamplerOutput
from tp_workers.runner.warmup import DummyRun, compile_kernels, sampling_runs, warm_up_sampling
from tp_workers.weights.loaders import Context

if TYPE_CHECKING:
    from tp_workers.runner.offload import Offload


def load_weights(shard: Shard, context: Context, progress: Callable[[int], None]) -> dict[str, Tensor]:
    stored = {}
    for name, loader in shard.weights.items():
        tensors = loader.load(context)
        stored.update({f"{name}:{role}": tensor for role, tensor in tensors.items()})
        progress(sum(tensor.nbytes for tensor in tensors.values()))
    return stored


class ModelRunner:
    """Runs the shard's graphs `body`, `head` and `adapted_head`. The head is its last adapter target."""

    _metadata_builder_type = MetadataBuilder
    _lm_head_type = LMHead
    _sampler_type = Sampler

    def __init__(self, config: LoadModel, rank: int, context: Context, progress: Callable[[int], None]) -> None:
        shard, limits, device = config.shard, config.limits, context.device
        self._config, self._device = config, device
        if any(spec.dtype.itemsize == 1 for spec in shard.cache_tensors().values()) and not has_fp8(device):
            raise ConfigError(f"kv_cache_dtype=fp8 needs FP8, which {torch.cuda.get_device_name(device)} lacks")
        memory.require(device, config.memory_share, shard.weight_bytes)
        self._stored = load_weights(shard, context, progress)
        self._weight_names = list(self._stored)
        self._allocate_pool(blocks_per_sequence(limits.groups, 1))  # for dummy batches
        self.adapters = AdapterStore(config, self._stored, context)
        builder = self._metadata_builder = self._metadata_builder_type(limits, self.adapters.table)

        program = functools.partial(self._build, context=context)
        self._body, plain, adapted = (program(shard.graphs[name]) for name in ("body", "head", "adapted_head"))
        self._cuda_graphs = CudaGraphRunner(self._body, builder, limits) if device.type == "cuda" else None
        self._long_steps: LongSteps | None = None
        if not backends.builds_ahead(config.engine):
            self._long_steps = LongSteps(shard.graphs["body"], program, builder, decode_capacities(builder, limits))

        everyone = context.communicators[tuple(range(len(config.vocabulary)))]
        last_op = shard.graphs["head"].nodes[-1].op
        self._lm_head = self._lm_head_type(plain, adapted, self.adapters.table, config.vocabulary, rank, last_op)
        previous, processed = builder.prev_sampled_token_ids, config.processed_logprobs
        self._sampler = self._sampler_type(
            self._lm_head.base_batch, previous, everyone, config.vocabulary, rank, processed
        )
        self._head_graphs: HeadGraphs | None = None
        self._unsampled: Iterable[Logits] = ()
        self._sampled: SamplerOutput
        self._offload: Offload | None = None  # from the first sleep on

    def profile_num_blocks(self, warn: Callable[[str], None]) -> ModelLoaded:
        """The blocks that fit. On a GPU this first runs the largest step, whose memory then stays reserved."""
        if self._cuda_graphs:
            self._warm_up(self._cuda_graphs, warn)
        room, block_bytes = memory.room(self._device, self._config.memory_share), self._pool[0].nbytes
        return ModelLoaded(max(0, room if self._cuda_graphs else room // 2) // block_bytes, block_bytes)

    def initialize_cache(self, command: InitializeCache) -> Memory:
        self._cache_size = command
        self._allocate_pool(command.num_blocks)
        self.adapters.pool = self._pool
        if self._cuda_graphs:
            self._cuda_graphs.capture()
        return self._memory(awake=True)

    def sleep(self) -> MemoryReport:
        """A CPU rank's weights are in host memory already, so it gives back only its pool."""
        if hasattr(self.adapters, "pool"):  # or else it sleeps already
            self.adapters.release_pool()
        if self._cuda_graphs:
            (self._offload or self._move_to_virtual_memory(self._cuda_graphs)).release()
        else:
            self._allocate_pool(1)
        return MemoryReport(self._memory(awake=False))

    def wake_up(self) -> MemoryReport:
        if not self._offload:
            self._allocate_pool(self._cache_size.num_blocks)
        elif shortage := self._offload.restore():
            return MemoryReport(self._memory(awake=False), shortage)
        self.adapters.pool = self._pool
        return MemoryReport(self._memory(awake=True))

    def copy_blocks(self, moves: Mapping[int, int]) -> None:
        self.adapters.wait_until_vacated(moves.values())
        for source, target in moves.items():
            self._pool[target] = self._pool[source]

    def check_kernels(self, capacities: Sequence[Capacity]) -> list[Comparison]:
        """Raises `ConfigError` if a kernel differs from its reference."""
        check = KernelCheck(self._config, self._stored, self._metadata_builder)
        unadapted = self._long_steps.fronts[0] if self._long_steps else None
        check.run(self._body, unadapted, capacities, self._lm_head, self._sampler.partial_argmax)
        return check.comparisons

    def execute_model(self, forward: Forward) -> None:
        self.adapters.wait_until_vacated(itertools.chain.from_iterable(forward.sequences.block_tables))
        prepared = self._cuda_graphs.prepare(forward.sequences) if self._cuda_graphs else None
        if forward.lookups:
            self._look_up_drafts(forward.lookups)
        if prepared:
            graph, hidden = prepared
            graph.replay()
        else:
            hidden = self._hidden_states(forward)
        self._unsampled = self._logits(forward, hidden)

    def sample_tokens(self, sample: Sample) -> SamplerOutput:
        logits, self._unsampled = self._unsampled, ()
        self._sampled = self._sampler(logits, sample.metadata, sample.bitmasks)
        return self._sampled

    def close(self) -> None:
        """Drop the CUDA graphs, and whatever else would outlive this object."""
        self.adapters.close()
        self._cuda_graphs = self._head_graphs = None
        if self._offload:
            self._offload.close()
        backends.release(self._config.engine)

    def _build(self, graph: Graph, context: Context) -> backends.Program:
        return backends.build(self._config.engine, graph, self._stored, context)

    def _move_to_virtual_memory(self, cuda_graphs: CudaGraphRunner) -> Offload:
        """Only ranks that sleep pay for this. The graphs are captured once more, and then outlast every sleep."""
        from tp_workers.runner.offload import Offload  # it needs cuda-python

        weights = {name: self._stored[name] for name in self._weight_names}
        offload = self._offload = Offload(weights, self._pool.nbytes, self._device)
        cuda_graphs.clear()
        self._stored.clear()
        self._head_graphs = None
        del weights, self._pool
        weights, pool = offload.replace_originals()
        self._stored.update(weights)
        self._allocate_pool(self._cache_size.num_blocks, pool)
        self._head_graphs = HeadGraphs(self._lm_head, self._sampler, self._dummy_hidden_states())
        cuda_graphs.capture()
        return offload

    def _memory(self, awake: bool) -> Memory:
        weights = self._config.shard.weight_bytes if awake or not self._offload else 0
        kv_cache = self._pool[: self._cache_size.num_kv_blocks].nbytes if awake else 0
        mapped = self._offload.mapped_bytes if self._offload else 0
        return Memory(weights, kv_cache, memory.held(self._device) + mapped)

    def _dummy_hidden_states(self) -> Tensor:
        shard = self._config.shard
        return torch.zeros(MAX_LOGITS_ROWS, shard.hidden_size, dtype=dtype_of(shard.dtype), device=self._device)

    def _look_up_drafts(self, lookups: Sequence[DraftLookup]) -> None:
        """This waits for the step before, and the GPU idles until it returns. So all else has been prepared."""
        size, first = sum(lookup.num_tokens for lookup in lookups), self._config.limits.sequences
        target = self._metadata_builder.prev_sampled_token_ids[first : first + size]
        host = torch.empty(size, dtype=torch.int32, pin_memory=target.is_cuda)
        values = host.numpy()
        values[:] = looked_up(lookups, self._sampled.wait_for_token_ids())
        target.copy_(host, non_blocking=True)

    def _hidden_states(self, forward: Forward) -> Tensor:
        """Without a CUDA graph."""
        sequences = forward.sequences
        if self._long_steps and len(sequences.tokens) > len(sequences.query_lens):
            return self._long_steps(sequences, forward.logits_indices)
        batch = self._metadata_builder.build(sequences)
        return self._body(batch, batch.tokens)[0]

    def _logits(self, forward: Forward, hidden: Tensor) -> Iterable[Logits]:
        """From a graph at once, or else a chunk at a time as the sampler asks."""
        sequences, rows = forward.sequences, forward.logits_indices
        usual = rows and rows == list(range(len(rows))) and not self._lm_head.changes_head(sequences.adapter_slots)
        if self._head_graphs and usual and (logits := self._head_graphs.replay(hidden, len(rows))):
            return [logits]
        return self._lm_head.compute_logits(hidden, sequences, rows)

    def _warm_up(self, cuda_graphs: CudaGraphRunner, warn: Callable[[str], None]) -> None:
        builder, hidden = self._metadata_builder, self._dummy_hidden_states()
        runs = itertools.chain(self._body_runs(cuda_graphs), sampling_runs(self._lm_head, hidden))
        compile_kernels(builder.launcher, runs, warn)
        self.check_kernels(cuda_graphs.capacities)
        torch.cuda.empty_cache()
        largest = dataclasses.replace(dummy_batch(builder, cuda_graphs.largest_step), rank_limit=GENERAL)
        output = self._body(largest, largest.tokens)  # held, as it is while a step samples
        warm_up_sampling(self._lm_head, self._sampler, hidden)
        del output
        if not backends.builds_ahead(self._config.engine):
            self._head_graphs = HeadGraphs(self._lm_head, self._sampler, hidden)
        self.adapters.warm_up()

    def _body_runs(self, cuda_graphs: CudaGraphRunner) -> Iterator[DummyRun]:
        """Between them, these launch every kernel that any batch can need."""
        eager = [*(self._long_steps.fronts if self._long_steps else ()), self._body]
        # cuDNN compiles on this thread, so its sizes come last, when Triton has other work to do meanwhile.
        capacities = sorted(cuda_graphs.capacities, key=lambda capacity: capacity.tokens >= PREFIX_TILE)
        runs = [(self._body, capacity) for capacity in capacities]
        for program, capacity in runs + [(program, cuda_graphs.largest_step) for program in eager]:
            batch = dummy_batch(self._metadata_builder, capacity)
            yield DummyRun(program, batch, batch.tokens, self.adapters.table.possible_rank_limits)

    def _allocate_pool(self, num_blocks: int, inside: Tensor | None = None) -> None:
        pool = CachePool(self._config.shard, self._config.limits.groups, num_blocks, self._device, inside)
        self._pool = pool.blocks
        self._stored.update(pool.tensors)
