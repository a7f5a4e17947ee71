"""One rank's graphs in this process, with no Ray."""

from tp_plugins.adapter_table import AdapterTable
from tp_plugins.batch import Sequences
from tp_plugins.cache import blocks_per_sequence, make_block_tables
from tp_plugins.invariant.metadata import InvariantMetadataBuilder
from tp_plugins.metadata import MetadataBuilder
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.loader.executor_config import make_executor_config
from tp_runtime.options import Options
from tp_workers import backends
from tp_workers.backends import invariant
from tp_workers.distributed import Communicator
from tp_workers.runner.cache_pool import CachePool
from tp_workers.runner.model_runner import load_weights
from tp_workers.weights.loaders import Context
from tp_workers.weights.sources import Files


class LocalRank:
    def __init__(self, model, device, blocks=16, **options):
        checkpoint = Checkpoint.open(model, dummy=options.get("load_format") == "dummy")
        (self.build,) = make_executor_config(checkpoint, Options.parse(options), device.type).ranks
        shard, self._blocks = self.build.shard, blocks
        groups = self.build.limits.groups
        self.context = Context(device, Files(), {(0,): Communicator()})
        self.stored = load_weights(shard, self.context, lambda loaded: None)
        self.pool = CachePool(shard, groups, 4 * blocks_per_sequence(groups, blocks), device)
        self.pool.blocks.zero_()
        self.stored |= self.pool.tensors
        self.table = AdapterTable(self.build.max_loras, len(shard.targets), self.build.max_lora_rank, device)
        builder = InvariantMetadataBuilder if self.build.batch_invariant else MetadataBuilder
        self.metadata_builder = builder(self.build.limits, self.table)

    def sequences(self, tokens, query_lens, starts, adapter_slots):
        """Up to four, for any model. The i-th keeps its cache from one call to the next."""
        tables = make_block_tables(self.build.limits.groups, starts, query_lens, self._blocks)
        return Sequences(tokens, query_lens, starts, adapter_slots, tables)

    def program(self, engine, graph="body"):
        if self.build.batch_invariant:
            return invariant.build(self.build.shard.graphs[graph], self.stored, self.context, split_k=graph == "body")
        return backends.build(engine, self.build.shard.graphs[graph], self.stored, self.context)
