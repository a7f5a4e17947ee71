"""The table through which kernels find each token's adapter weights."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# The int64 fields of one entry. Addresses are 16-byte aligned, and zero means absent.
A, B, GAIN, SHIFT, RANK, SCALE, WEIGHT = range(7)
FIELDS = 8
RANK_ALIGNMENT = 8
BASE_SLOT = 0


@dataclass(frozen=True)
class ModuleWeights:
    """One rank's part of what an adapter does to one module: `gain * (x W^T + scale * x A^T B^T) + shift`."""

    a: Tensor | None = None  # [rank, K], the rank padded with zeros to RANK_ALIGNMENT
    b: Tensor | None = None  # [N, rank]
    scale: float = 1.0
    gain: Tensor | None = None  # [N] float32
    shift: Tensor | None = None  # [N] float32
    weight: Tensor | None = None  # stands in for the module's own weight

    @property
    def rank(self) -> int:
        return 0 if self.b is None else self.b.shape[1]

    def entry(self) -> list[int]:
        fields = [0] * FIELDS
        for index, tensor in ((A, self.a), (B, self.b), (GAIN, self.gain), (SHIFT, self.shift), (WEIGHT, self.weight)):
            if tensor is not None:
                fields[index] = tensor.data_ptr()
        fields[RANK] = self.rank
        (fields[SCALE],) = struct.unpack("i", struct.pack("f", self.scale))
        return fields


_UNADAPTED = ModuleWeights()


class AdapterTable:
    """[slot, module] -> addresses and rank. Its own address never changes, so one CUDA graph serves every adapter.

    Slot 0 is the base model and stays empty. The table keeps the tensors that it points to alive.
    """

    def __init__(self, slots: int, modules: int, max_rank: int, device: torch.device) -> None:
        self.modules = max(modules, 1)
        self.max_rank = -(-max_rank // 16) * 16
        self.entries = torch.zeros(slots + 1, self.modules, FIELDS, dtype=torch.int64, device=device)
        self.ranks = [0] * (slots + 1)  # each slot's largest
        self._weights: list[Mapping[int, ModuleWeights]] = [{} for _ in self.ranks]

    def assign(self, slot: int, weights: Mapping[int, ModuleWeights]) -> None:
        """Point a slot at new weights, by module number, in the order of the current stream."""
        host = torch.zeros(self.entries.shape[1:], dtype=torch.int64, pin_memory=self.entries.is_cuda)
        if weights:
            host.numpy()[list(weights)] = np.array([module.entry() for module in weights.values()])
        self.entries[slot].copy_(host, non_blocking=True)
        self.ranks[slot] = max((module.rank for module in weights.values()), default=0)
        self._weights[slot] = weights

    def get(self, slot: int, module: int) -> ModuleWeights:
        return self._weights[slot].get(module, _UNADAPTED)

    def adapts(self, slot: int, module: int) -> bool:
        return module in self._weights[slot]
