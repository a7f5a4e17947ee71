"""Sizes the pool of blocks that the KV cache and the adapters share on each rank."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

from tp_plugins.batch import BLOCK_SIZE
from tp_plugins.cache import blocks_per_entry
from tp_plugins.errors import ConfigError
from tp_plugins.metadata import Limits
from tp_runtime.loader.executor_config import ExecutorConfig
from tp_runtime.options import Options
from tp_workers.protocol.messages import ModelLoaded


@dataclass(frozen=True)
class MemoryPool:
    """The KV cache may use the first `num_kv_blocks`, and adapters the last `adapter_blocks`. The two overlap.

    The blocks that adapters can never take hold a request of `max_model_len`, so every request can always run alone.
    """

    num_kv_blocks: int
    adapter_blocks: range
    block_bytes: int  # on the rank whose blocks are smallest
    max_model_len: int

    @property
    def num_blocks(self) -> int:
        return self.adapter_blocks.stop

    @property
    def adapter_bytes(self) -> int:
        return len(self.adapter_blocks) * self.block_bytes

    @classmethod
    def fit(
        cls, config: ExecutorConfig, options: Options, ranks: Sequence[ModelLoaded], max_model_len: int | None
    ) -> MemoryPool:
        """With no `max_model_len` to honour, it is the model's, or as much of that as leaves room for adapters."""
        available, block_bytes = min(rank.num_blocks for rank in ranks), min(rank.block_bytes for rank in ranks)
        limits = config.limits
        needed, longest = limits.max_blocks(max_model_len or 1), limits.max_blocks(config.max_model_len)
        # An adapter takes a run of whole blocks, so there must be room for rounding and for gaps.
        for_adapters = 2 * -(-config.adapter_bytes // block_bytes) + options.max_loras
        if entries := options.num_gpu_blocks_override:  # in every attention layer, beside one request's states
            num_kv_blocks = entries * blocks_per_entry(limits.groups) + limits.max_blocks(0)
            kv_only, total = num_kv_blocks, num_kv_blocks + max(1, min(for_adapters, available - num_kv_blocks))
        else:
            num_kv_blocks = min(available, config.max_num_seqs * longest)
            total = min(available, num_kv_blocks + for_adapters)
            reserved = -(-(options.adapter_gpu_bytes or config.usual_adapter_bytes) // block_bytes)
            reserved = reserved if options.adapter_gpu_bytes else min(reserved, total // 2)
            kv_only = max(min(longest, total - reserved), min(needed, total - 1), total - for_adapters)
        if kv_only < needed:
            room, wanted = _longest_sequence(limits, kv_only), -(-(max_model_len or 1) // BLOCK_SIZE) * BLOCK_SIZE
            raise ConfigError(
                f"the model does not fit: the KV cache has room for {room} tokens and needs {wanted}; use more ranks, "
                "quantization, a higher gpu_memory_utilization, or a lower max_model_len or max_num_batched_tokens"
            )
        length = min(config.max_model_len, _longest_sequence(limits, kv_only))
        return cls(num_kv_blocks, range(kv_only, total), block_bytes, length)


def _longest_sequence(limits: Limits, num_blocks: int) -> int:
    """The most tokens that a request can reach in so many blocks."""
    lengths = range(BLOCK_SIZE, (limits.blocks_each + 1) * BLOCK_SIZE, BLOCK_SIZE)
    return bisect.bisect_right(lengths, num_blocks, key=limits.max_blocks) * BLOCK_SIZE
