"""Decides what each rank loads, from the checkpoint, the options and the hardware."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from tp_plugins.adapter_table import RANK_ALIGNMENT, USUAL_RANK
from tp_plugins.batch import BLOCK_SIZE
from tp_plugins.cache import CacheGroup, StateSpec, group_caches
from tp_plugins.errors import ConfigError
from tp_plugins.metadata import Limits
from tp_plugins.tensors import dtype_of
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.checkpoints.quantization import Quantization
from tp_runtime.loader.invariance import check_invariance
from tp_runtime.models import FAMILIES
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.models.layers.sharding import split
from tp_runtime.options import Options
from tp_workers.ir.graph import AdapterTarget, Shard
from tp_workers.protocol.draft_lookup import MAX_VOCAB_SIZE
from tp_workers.protocol.messages import LoadModel

_DEFAULT_BATCHED_TOKENS = {"cpu": 512, "cuda": 8192}
_DRAFT_ROWS = 64  # for which a full batch still has room


@dataclass(frozen=True)
class ExecutorConfig:
    ranks: tuple[LoadModel, ...]
    max_model_len: int
    max_num_seqs: int  # `limits` has room for draft tokens too, each of which runs as a sequence
    limits: Limits
    adapter_bytes: int  # the most that adapters may take on a rank, memory allowing
    usual_adapter_bytes: int  # that a long context may not take from them

    @property
    def engine(self) -> str:
        return self.ranks[0].engine


def context_length(checkpoint: Checkpoint, options: Options) -> int:
    default, longest = checkpoint.config.context
    if (options.max_model_len or 0) > longest:
        raise ConfigError(f"max_model_len is {options.max_model_len}, but the model has only {longest} positions")
    return options.max_model_len or default


def describe_shards(checkpoint: Checkpoint, options: Options, device: str) -> list[Shard]:
    config = checkpoint.config.for_length(context_length(checkpoint, options))
    dtype = options.dtype if options.dtype != "auto" else "float32" if device == "cpu" else config.dtype
    group, shards = tuple(range(options.tensor_parallel_size)), []
    for rank in group:
        builder = GraphBuilder(rank, group, dtype, checkpoint.source, Quantization.of(checkpoint, options))
        FAMILIES[config.model_type](builder, config)
        shards.append(builder.shard())
    return shards


def make_executor_config(checkpoint: Checkpoint, options: Options, device: str) -> ExecutorConfig:
    """`device` is "cpu" or "cuda"."""
    length, ranks = context_length(checkpoint, options), options.tensor_parallel_size
    tokens = options.max_num_batched_tokens or max(_DEFAULT_BATCHED_TOKENS[device], options.max_num_seqs)
    seats, draft_rows = min(options.max_num_seqs, tokens), _DRAFT_ROWS if options.speculative_config else 0
    limits = Limits(tokens, min(seats + draft_rows, tokens), -(-length // BLOCK_SIZE))
    ranks_per_device = ranks * options.data_parallel_size if options.share_gpus or device == "cpu" else 1
    shards = describe_shards(checkpoint, options, device)
    if options.batch_invariant:
        check_invariance(checkpoint, options, shards[0])
    groups = group_caches([shard.cache_specs for shard in shards], length)
    if options.speculative_config:
        _check_speculation(groups[0], checkpoint.config.vocab_size)
    rank_16, largest = map(max, zip(*(_adapter_sizes(shard, options) for shard in shards), strict=True))
    usual = max(options.max_loras * rank_16, largest)
    most = usual if options.num_gpu_blocks_override else options.max_loras * largest
    commands = tuple(
        LoadModel(
            shard=shard,
            engine=device if options.engine == "auto" else options.engine,
            limits=dataclasses.replace(limits, cache_groups=cache_groups),
            vocabulary=split(checkpoint.config.vocab_size, ranks),
            max_loras=options.max_loras,
            max_lora_rank=options.max_lora_rank,
            memory_share=options.gpu_memory_utilization / ranks_per_device,
            peer_timeout=options.step_timeout if options.all_reduce == "peer" and ranks > 1 else None,
            processed_logprobs=options.logprobs_mode == "processed_logprobs",
            batch_invariant=options.batch_invariant,
        )
        for shard, cache_groups in zip(shards, groups, strict=True)
    )
    return ExecutorConfig(commands, length, seats, commands[0].limits, options.adapter_gpu_bytes or most, usual)


def _check_speculation(groups: Sequence[CacheGroup], vocab_size: int) -> None:
    if any(isinstance(group.spec, StateSpec) for group in groups):
        raise ConfigError(
            "speculative_config cannot be combined with recurrent layers (Gated DeltaNet), "
            "because their state cannot go back after a rejected draft"
        )
    if vocab_size > MAX_VOCAB_SIZE:
        raise ConfigError(f"speculative_config needs a vocabulary of at most {MAX_VOCAB_SIZE:,} tokens")


def _adapter_sizes(shard: Shard, options: Options) -> tuple[int, int]:
    """The bytes of a rank-16 DoRA on every projection, and of the largest adapter that can load."""

    def size(targets: Sequence[AdapterTarget], rank: int, vectors: int) -> int:
        padded = -(-rank // RANK_ALIGNMENT) * RANK_ALIGNMENT
        shapes = [
            (max(target.experts, 1), len(target.rows), len(target.columns) if target.columns else target.shape[-1])
            for target in targets
        ]
        return sum(
            count * (padded * (rows + columns) * itemsize + vectors * (4 * rows + 16))
            for count, rows, columns in shapes
        )

    itemsize, embedding = dtype_of(shard.dtype).itemsize, shard.targets[0]
    projections = [target for target in shard.targets[:-1] if target.kind in ("linear", "experts")]
    largest = size([embedding, *projections, shard.targets[-1]], options.max_lora_rank, vectors=2)
    saved_embeddings = 2 * len(embedding.rows) * embedding.shape[1] * itemsize
    usual = size(projections, min(USUAL_RANK, options.max_lora_rank), vectors=1)
    return usual, largest + saved_embeddings * 5 // 4  # they may have rows for added tokens
