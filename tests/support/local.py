"""One rank's graphs in this process, with no Ray."""

import torch

from tp_plugins.adapter_table import AdapterTable
from tp_plugins.batch import BLOCK_SIZE
from tp_plugins.metadata import MetadataBuilder
from tp_plugins.tensors import dtype_of
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.loader.executor_config import make_executor_config
from tp_runtime.options import Options
from tp_workers import backends
from tp_workers.distributed import Communicator
from tp_workers.runner.model_runner import load_weights
from tp_workers.weights.loaders import Context
from tp_workers.weights.sources import Files


class LocalRank:
    def __init__(self, model, device, blocks=16, **options):
        checkpoint = Checkpoint.open(model, dummy=options.get("load_format") == "dummy")
        (self.build,) = make_executor_config(checkpoint, Options.parse(options), device.type).ranks
        shard, cache = self.build.shard, self.build.shard.cache
        self.context = Context(device, Files(), {(0,): Communicator()})
        self.stored = load_weights(shard, self.context, lambda loaded: None)
        shape = blocks, cache.kv_heads, BLOCK_SIZE, cache.head_dim
        self.stored |= {name: torch.zeros(shape, dtype=dtype_of(cache.dtype), device=device) for name in cache.names}
        self.table = AdapterTable(self.build.max_loras, len(shard.targets), self.build.max_lora_rank, device)
        self.metadata_builder = MetadataBuilder(self.build.limits, self.table)

    def program(self, engine, graph="body"):
        return backends.build(engine, self.build.shard.graphs[graph], self.stored, self.context)
