"""The memory that the KV cache, recurrent states and adapters share."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tp_plugins.cache import CacheGroup, block_bytes
from tp_workers.ir.graph import Shard, cache_value


class CachePool:
    """Any block can serve any cache group, and a run of blocks is contiguous, so it can hold an adapter.

    The groups' tensors therefore overlap. Each layer touches only the blocks that its tables name. It lies in the
    bytes of `memory`, if that is given.
    """

    def __init__(
        self, shard: Shard, groups: Sequence[CacheGroup], num_blocks: int, device: torch.device,
        memory: Tensor | None = None,
    ) -> None:  # fmt: skip
        shape = num_blocks, block_bytes(groups)
        self.blocks = torch.empty(shape, dtype=torch.uint8, device=device) if memory is None else memory.view(shape)
        self.tensors: dict[str, Tensor] = {}  # by value, each [blocks, ...]
        names, specs = list(shard.caches), shard.cache_tensors()
        for group in groups:
            for index, layer in enumerate(group.layers):
                offset = index % group.layers_per_block * group.layer_bytes
                for tensor in group.spec.tensors:
                    spec = specs[value := cache_value(names[layer], tensor.role)]
                    first = self.blocks[0, offset : offset + spec.nbytes].view(spec.dtype).view(spec.shape)
                    # Kernels are compiled for the stride between blocks, which a view of a single block would lose.
                    strides = self.blocks.shape[1] // spec.dtype.itemsize, *first.stride()
                    self.tensors[value] = first.as_strided((num_blocks, *spec.shape), strides)
                    offset += tensor.padded_bytes
