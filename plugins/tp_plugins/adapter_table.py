"""The table through which kernels find each token's adapter weights."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# The int64 fields of one entry. Addresses are 16-byte aligned, and zero means absent.
A, B, GAIN, SHIFT, RANK, SCALE, WEIGHT, TOKEN_ROWS = range(8)
TOKEN_MAP = SHIFT  # in an entry with TOKEN_ROWS; a ninth field would outgrow 64 bytes
FIELDS = 8
ADDRESSES = {
    "a": A, "b": B, "gain": GAIN, "shift": SHIFT, "weight": WEIGHT, "token_rows": TOKEN_ROWS, "token_map": TOKEN_MAP,
}  # fmt: skip
RANK_ALIGNMENT = 8
# The adapter kernels are compiled for each of these ranks, since a higher one costs registers. The general ones take
# any rank, GENERAL_BLOCK at a time, and shifts.
USUAL_RANK, GENERAL_BLOCK, GENERAL = 16, 64, 1 << 16
RANK_LIMITS = (USUAL_RANK, 32, 64, GENERAL)


def scale_field(scale: float, depth: int) -> int:
    """The low half holds the scale as a float32. The high half holds A's columns, which for an embedding vary."""
    return struct.unpack("<q", struct.pack("<fi", scale, depth))[0]


@dataclass(frozen=True)
class ModuleWeights:
    """One rank's part of what an adapter does to one module: `gain * (x W^T + scale * x A^T B^T) + shift`.

    A layer's routed experts are one module, whose `a`, `b` and `gain` have the expert as a further, first axis.
    """

    a: Tensor | None = None  # [rank, K], the rank padded with zeros to RANK_ALIGNMENT
    b: Tensor | None = None  # [N, rank]
    scale: float = 1.0
    gain: Tensor | None = None  # [N] float32
    shift: Tensor | None = None  # [N] float32
    weight: Tensor | None = None  # stands in for the module's own weight
    token_rows: Tensor | None = None  # [n, hidden], which stand in for some rows of an embedding's or head's weight
    token_map: Tensor | None = None  # int32, for each of the rank's ids: its row there, counted from 1, or 0
    added_ids: int = 0  # to the vocabulary, all on the last rank; negative if it is shorter than the model's

    @property
    def rank(self) -> int:
        return 0 if self.b is None else self.b.shape[-1]

    def entry(self) -> list[int]:
        fields = [0] * FIELDS
        for name, index in ADDRESSES.items():
            if (tensor := getattr(self, name)) is not None:
                fields[index] = tensor.data_ptr()
        fields[RANK], fields[SCALE] = self.rank, scale_field(self.scale, 0 if self.a is None else self.a.shape[-1])
        return fields


_UNADAPTED = ModuleWeights()


class AdapterTable:
    """[slot, module] -> addresses and rank. Its own address never changes, so one CUDA graph serves every adapter.

    Slot 0 is the base model and stays empty. The table keeps the tensors that it points to alive.
    """

    def __init__(self, adapter_slots: int, modules: int, max_rank: int, device: torch.device) -> None:
        self.modules = max(modules, 1)
        self.max_rank = -(-max(max_rank, 1) // GENERAL_BLOCK) * GENERAL_BLOCK
        self.entries = torch.zeros(adapter_slots + 1, self.modules, FIELDS, dtype=torch.int64, device=device)
        self.ranks = [0] * (adapter_slots + 1)  # each slot's largest
        self.rank_limits = [USUAL_RANK] * (adapter_slots + 1)  # of the kernels that each slot needs
        self.possible_rank_limits = sorted(
            {*(limit for limit in RANK_LIMITS if limit < 2 * max_rank), USUAL_RANK, GENERAL}
        )
        self.heads: dict[int, ModuleWeights] = {}  # the slots that adapt the last module, which in a model is the head
        self._weights: list[Mapping[int, ModuleWeights]] = [{} for _ in self.ranks]

    def assign(self, adapter_slot: int, weights: Mapping[int, ModuleWeights]) -> None:
        """Point a slot at new weights, by module number, in the order of the current stream."""
        entries = np.zeros((self.modules, FIELDS), np.int64)
        for number, module in weights.items():
            entries[number] = module.entry()
        self.install(adapter_slot, weights, entries)

    def install(self, adapter_slot: int, weights: Mapping[int, ModuleWeights], entries: NDArray[np.int64]) -> None:
        """`assign`, for a caller that has the entries already."""
        host = torch.empty(entries.shape, dtype=torch.int64, pin_memory=self.entries.is_cuda)
        host.numpy()[:] = entries
        self.entries[adapter_slot].copy_(host, non_blocking=True)
        self.ranks[adapter_slot] = int(entries[:, RANK].max())
        self._weights[adapter_slot] = weights
        # Only the embedding and the head have token rows, and a head that has them runs outside the kernels.
        shifted = entries[entries[:, TOKEN_ROWS] == 0, SHIFT].any()
        needed = GENERAL if shifted else self.ranks[adapter_slot]
        self.rank_limits[adapter_slot] = next(limit for limit in self.possible_rank_limits if limit >= needed)
        self.heads.pop(adapter_slot, None)
        if self.modules - 1 in weights:
            self.heads[adapter_slot] = weights[self.modules - 1]

    def get(self, adapter_slot: int, module: int) -> ModuleWeights:
        return self._weights[adapter_slot].get(module, _UNADAPTED)
