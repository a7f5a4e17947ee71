"""The messages of `tp-runtime bench --collectives`."""

from __future__ import annotations

import msgspec

from tp_workers.protocol import Message


class CompareCollectives(Message, frozen=True):
    """Check and time both kinds of all-reduce, with no model. The reply is `CollectivesCompared`."""

    ranks: int
    hidden_size: int
    dtype: str
    tokens: tuple[int, ...]


class SizeCompared(msgspec.Struct, frozen=True):
    """An all-reduce with the residual and RMSNorm, in a CUDA graph. Times are in microseconds."""

    tokens: int
    nccl_us: float
    peer_us: float
    error: float  # the largest norm of the difference between a row's two results, over the norm of NCCL's
    same_on_all_ranks: bool  # bit for bit, over peer memory


class CollectivesCompared(Message, frozen=True):
    sizes: list[SizeCompared]  # those of `tokens` that are not above `max_tokens`
    max_tokens: int  # of a step whose sums go over peer memory
    shares_gpus: bool
