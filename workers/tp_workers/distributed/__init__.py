"""Collectives within a group of ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

Group = tuple[int, ...]


class Store(Protocol):
    """Where ranks leave notes for each other while they connect. The engine core carries them."""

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


def connect(group: Group, rank: int, device: torch.device, store: Store) -> Communicator:
    """Called by every member: NCCL between GPUs and Gloo between CPUs."""
    if len(group) == 1:
        return Communicator()
    if device.type == "cuda":
        from tp_workers.distributed.nccl import Nccl

        return Nccl(group, rank, store)
    from tp_workers.distributed.gloo import Gloo

    return Gloo(group, rank, store)
