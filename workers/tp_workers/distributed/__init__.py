"""Collectives within a group of ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from tp_plugins.errors import ConfigError
from tp_workers.requirements import cupy_problem

Group = tuple[int, ...]


class Store(Protocol):
    """The key-value store for the ranks' rendezvous. The engine core relays its entries."""

    def post(self, key: str, value: bytes) -> None: ...

    def wait_for(self, key: str) -> bytes: ...


class Communicator:
    """A group of one, and the interface of larger ones. Tensors are contiguous."""

    size = 1

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum in place, and return the tensor."""
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """[size, *shape]"""
        return tensor[None]

    def join_columns(self, tensor: Tensor, widths: Sequence[int]) -> Tensor:
        """Every member's [rows, width] side by side. The gather needs equal counts, so it pads and trims."""
        if self.size == 1:
            return tensor
        parts = self.all_gather(functional.pad(tensor, (0, max(widths) - tensor.shape[1])).contiguous())
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)

    def close(self) -> None:
        """Called by every member, once the CUDA graphs that captured its collectives are gone."""


def connect(group: Group, rank: int, device: torch.device, store: Store) -> Communicator:
    """Called by every member: NCCL between GPUs and Gloo between CPUs."""
    if len(group) == 1:
        return Communicator()
    if device.type == "cuda":
        return connect_gpus(group, rank, store)
    from tp_workers.distributed.gloo import Gloo

    return Gloo(group, rank, store)


def connect_gpus(group: Group, rank: int, store: Store) -> Communicator:
    if problem := cupy_problem():
        raise ConfigError(problem)
    from tp_workers.distributed.nccl import Nccl

    return Nccl(group, rank, store)
