"""An adapter that no tenant owns, with which a rank rehearses loading as it starts."""

from __future__ import annotations

import math

from tp_plugins.tensors import dtype_of
from tp_workers.ir.graph import Shard
from tp_workers.protocol.adapter_messages import Contents, ModuleSources, Role, Stored

PATH = "/dev/zero"


def sample_contents(shard: Shard, rank: int) -> Contents:
    """A DoRA on every projection."""
    modules, offset = {}, 0
    for number, target in enumerate(shard.targets[:-1]):
        if target.kind == "linear":
            (outputs, inputs), tensors = target.shape, dict[Role, Stored]()
            shapes: dict[Role, tuple[int, ...]] = {"a": (rank, inputs), "b": (outputs, rank), "magnitude": (outputs,)}
            for role, shape in shapes.items():
                tensors[role] = Stored(offset, shape, shard.dtype)
                offset += math.prod(shape) * dtype_of(shard.dtype).itemsize
            modules[number] = ModuleSources(tensors)
    return Contents(modules, shard.targets[0].shape[0])
