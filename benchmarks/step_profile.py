"""Times one step of one rank's shard on a GPU, kernel by kernel, with random weights and DoRA adapters.

    python benchmarks/step_profile.py benchmarks/shapes/8b --layers 4 --steps 1x1@256 64x1@256 8x1024@0

A step is SEQUENCESxTOKENS@CONTEXT, or a sum of those, as 64x1@1024+1x1984@0. With -tp N it runs rank 0's shard alone,
without its collectives.
"""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import json
import statistics
import warnings
from collections import defaultdict
from collections.abc import Callable

import torch
from msgspec.structs import replace

from tp_plugins.adapter_table import AdapterTable, ModuleWeights
from tp_plugins.batch import BLOCK_SIZE, ForwardBatch, Sequences
from tp_plugins.cache import make_block_tables
from tp_plugins.compilation import compiling
from tp_plugins.contract import Plugin, Tensors
from tp_plugins.metadata import MetadataBuilder
from tp_plugins.moe import FusedMoe
from tp_plugins.tensors import dtype_of
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.loader.executor_config import make_executor_config
from tp_runtime.options import Options
from tp_workers import backends
from tp_workers.backends.overlap import Apply
from tp_workers.distributed import Communicator
from tp_workers.ir.graph import AdapterTarget
from tp_workers.runner.cache_pool import CachePool
from tp_workers.runner.model_runner import load_weights
from tp_workers.weights.loaders import Context
from tp_workers.weights.sources import Files


class ShardRunner:
    """Rank 0's decoder layers in this process, with a KV cache and adapters."""

    def __init__(self, model: str, layers: int | None, device: torch.device, **options: object) -> None:
        checkpoint = Checkpoint.open(model, dummy=True)
        self.layers = layers or checkpoint.config.num_hidden_layers
        config = replace(checkpoint.config, num_hidden_layers=self.layers)
        executor_config = make_executor_config(
            dataclasses.replace(checkpoint, config=config), Options.parse(options), "cuda"
        )
        self.config, self.device = executor_config.ranks[0], device
        self.context = Context(device, Files(), defaultdict(Communicator))
        shard = self.config.shard
        self.table = AdapterTable(self.config.max_loras, len(shard.targets), self.config.max_lora_rank, device)
        self.stored: dict[str, torch.Tensor] = {}
        self.body = backends.build(self.config.engine, shard.graphs["body"], self.stored, self.context)

    def load(self, blocks: int, adapters: int, rank: int) -> None:
        """`blocks` is how many a single attention layer needs."""
        shard, groups = self.config.shard, self.config.limits.groups
        self.stored |= load_weights(shard, self.context, lambda loaded: None)
        pool = CachePool(shard, groups, blocks * sum(group.width for group in groups), self.device)
        for tensor in pool.tensors.values():
            tensor.copy_(self._random(*tensor.shape))
        self.stored |= pool.tensors
        for adapter_slot in range(1, adapters + 1):
            weights = {
                module: self._dora(target, rank)
                for module, target in enumerate(shard.targets[:-1])
                if target.kind in ("linear", "experts")
            }
            self.table.assign(adapter_slot, weights)

    def batch(self, step: str, adapters: int) -> ForwardBatch:
        rows = sorted((index % adapters + 1 if adapters else 0, *one) for index, one in enumerate(parse_step(step)))
        adapter_slots, query_lens, contexts = map(list, zip(*rows, strict=True))
        block_tables = make_block_tables(self.config.limits.groups, contexts, query_lens, _blocks_each(step))
        tokens = torch.randint(1000, (sum(query_lens),)).tolist()
        metadata_builder = MetadataBuilder(self.config.limits, self.table)
        return metadata_builder.build(
            Sequences(tokens, query_lens, contexts, adapter_slots, block_tables),
            metadata_builder.capacity(len(rows), prefill=False) if len(tokens) == len(rows) else None,
        )

    def compile(self, batches: list[ForwardBatch]) -> None:
        with compiling(batches[0].launcher, warnings.warn) as compiler:
            for batch in batches:
                self.body(dataclasses.replace(batch, launcher=compiler), batch.tokens)

    def capture(self, batch: ForwardBatch) -> torch.cuda.CUDAGraph:
        self.body(batch, batch.tokens)
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        self.body(batch, batch.tokens)
        graph.capture_end()
        return graph

    def experts_in_use(self, batch: ForwardBatch) -> list[int]:
        """For each layer that has experts, how many of them this batch reads."""

        def count(apply: Apply, plugin: Plugin, batch: ForwardBatch, inputs: Tensors) -> tuple[torch.Tensor, ...]:
            if isinstance(plugin, FusedMoe):
                counts.append(len(plugin.route(inputs)[0][: len(batch.sequences.tokens)].unique()))
            return apply(plugin, batch, inputs)

        counts: list[int] = []
        self.body(batch, batch.tokens, observer=count)
        return counts

    def _dora(self, target: AdapterTarget, rank: int) -> ModuleWeights:
        experts = [target.experts] if target.experts else []
        return ModuleWeights(
            a=self._random(*experts, rank, len(target.columns) if target.columns else target.shape[1]),
            b=self._random(*experts, len(target.rows), rank),
            gain=torch.ones(*experts, len(target.rows), device=self.device),
        )

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype_of(self.config.shard.dtype), device=self.device).normal_(0, 0.01)


def parse_step(step: str) -> list[tuple[int, int]]:
    """Each sequence's tokens and context."""
    parts = (map(int, part.replace("@", "x").split("x")) for part in step.split("+"))
    return [(tokens, context) for count, tokens, context in parts for _ in range(count)]


def _blocks_each(step: str) -> int:
    return -(-max(map(sum, parse_step(step))) // BLOCK_SIZE)


def blocks_for(steps: list[str]) -> int:
    return max(len(parse_step(step)) * _blocks_each(step) for step in steps)


def microseconds(run: Callable[[], object], repeats: int = 9) -> float:
    """The median time on the device, with the runs queued back to back."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    run()
    events[0].record()
    for event in events[1:]:
        run()
        event.record()
    events[-1].synchronize()
    return 1000 * statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))


def timeline(run: Callable[[], None], layers: int) -> list[tuple[str, float]]:
    """A layer's kernels, each with the time from the previous kernel's end to its own, since kernels overlap."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    kernels = [event for event in profile.events() if event.device_type.name == "CUDA" and "Memset" not in event.name]
    kernels.sort(key=lambda event: event.time_range.end)
    gains = [(b.name[:24], b.time_range.end - a.time_range.end) for a, b in itertools.pairwise(kernels)]
    each = len(gains) // layers
    rows = [gains[layer * each : (layer + 1) * each] for layer in range(min(1, layers - 1), layers)]
    return [(column[0][0], statistics.median(gain for _, gain in column)) for column in zip(*rows, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--steps", nargs="+", default=["1x1@256", "64x1@256", "256x1@1088", "8x1024@0"])
    parser.add_argument("--adapters", type=int, nargs="+", default=[32])
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("-tp", type=int, default=1)
    parser.add_argument("--options", type=json.loads, default={}, help="options of LLM, as JSON")
    given = parser.parse_args()
    torch.cuda.set_stream(torch.cuda.Stream())
    runner = ShardRunner(
        given.model, given.layers, torch.device("cuda"), tensor_parallel_size=given.tp, **given.options
    )
    runner.load(blocks_for(given.steps), max(given.adapters), given.rank)
    for step in given.steps:
        for adapters in given.adapters:
            batch = runner.batch(step, adapters)
            runner.compile([batch])
            graph = runner.capture(batch)
            print(f"{step}, {adapters} adapters: {microseconds(graph.replay) / runner.layers:.1f} us a layer")
            print("   ", ", ".join(f"{name} {gain:.1f}" for name, gain in timeline(graph.replay, runner.layers)))
            if counts := runner.experts_in_use(batch):
                print(f"    a layer reads {min(counts)} to {max(counts)} experts, mean {statistics.mean(counts):.1f}")


if __name__ == "__main__":
    main()
