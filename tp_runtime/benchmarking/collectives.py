"""`tp-runtime bench --collectives`: checks and times both kinds of all-reduce on this machine's GPUs."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch
from msgspec.structs import replace

from tp_plugins.errors import ConfigError
from tp_plugins.tensors import dtype_of
from tp_runtime.executor import Executor
from tp_runtime.executor.launchers import make_launcher
from tp_runtime.executor.transport import Wakeup
from tp_runtime.options import Options
from tp_workers.processes import Janitor
from tp_workers.protocol.collective_messages import CollectivesCompared, CompareCollectives, SizeCompared

TOKENS = (1, 4, 16, 32, 64, 128)
_ROUNDINGS = 4  # by which the kinds may differ: NCCL rounds after each addition, and peer memory once
_MARGIN = 0.95  # of NCCL's time, under which the other kind counts as faster


def compare(options: Options, hidden_size: int, dtype: str) -> CollectivesCompared:
    """Starts ranks with no model. Each size has the worst of the ranks' figures."""
    ranks = options.tensor_parallel_size
    if ranks < 2:
        raise ConfigError("--collectives needs a tensor_parallel_size of 2 or more")
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(contextlib.closing(Janitor())).folder
        launcher = stack.enter_context(contextlib.closing(make_launcher(replace(options, all_reduce="peer"))))
        wakeup = stack.enter_context(contextlib.closing(Wakeup()))
        executor = stack.enter_context(contextlib.closing(Executor(launcher, ranks, folder, wakeup)))
        executor.launch()
        command = CompareCollectives(ranks, hidden_size, dtype, TOKENS)
        replies = executor.collective_rpc([command] * ranks, CollectivesCompared)
    return replace(replies[0], sizes=[_worst(size) for size in zip(*(reply.sizes for reply in replies), strict=True)])


def recommend(compared: CollectivesCompared, dtype: str) -> str:
    """Which kind to choose, and why. Raises `ConfigError` if their results differ."""
    limit = _ROUNDINGS * torch.finfo(dtype_of(dtype)).eps
    for size in compared.sizes:
        if not size.error <= limit or not size.same_on_all_ranks:
            fault = f"differs from NCCL by {size.error:.2g}" if size.same_on_all_ranks else "differs between the ranks"
            raise ConfigError(f"on {size.tokens} tokens, the sum over peer memory {fault}; use all_reduce='nccl'")
    agree = "The results agree."
    if compared.shares_gpus:
        return f"{agree} The ranks share a GPU and take turns on it, so the times mean nothing. Keep --all-reduce nccl."
    faster = [size.tokens for size in compared.sizes if size.peer_us < _MARGIN * size.nccl_us]
    slower = [size.tokens for size in compared.sizes if size.nccl_us < _MARGIN * size.peer_us]
    if not faster:
        return f"{agree} Choose --all-reduce nccl: peer memory is no faster at any size."
    if not slower:
        return (
            f"{agree} Choose --all-reduce peer: it is faster for steps of {_listed(faster)} tokens, and slower for "
            f"none. Steps of more than {compared.max_tokens} tokens use NCCL either way."
        )
    return (
        f"{agree} Choose --all-reduce peer if most of your steps have {_listed(faster)} tokens, and nccl if they "
        f"have {_listed(slower)}."
    )


def _worst(of_ranks: Sequence[SizeCompared]) -> SizeCompared:
    return SizeCompared(
        tokens=of_ranks[0].tokens,
        nccl_us=round(max(one.nccl_us for one in of_ranks), 1),
        peer_us=round(max(one.peer_us for one in of_ranks), 1),
        error=max(one.error for one in of_ranks),
        same_on_all_ranks=all(one.same_on_all_ranks for one in of_ranks),
    )


def _listed(tokens: Sequence[int]) -> str:
    return " or ".join(", ".join(map(str, tokens)).rsplit(", ", 1))
