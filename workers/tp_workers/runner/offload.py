"""A GPU rank's weights and pool of blocks, in memory that it can give back while it sleeps."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Mapping

import psutil
import torch
from torch import Tensor

from tp_plugins.contract import TensorSpec
from tp_plugins.errors import RankError
from tp_workers.runner.virtual_memory import PinnedMemory, VirtualMemory

_ALIGNMENT = 512  # bytes, as in PyTorch's allocator


def empty_cache(device: torch.device) -> int:
    """Give back what PyTorch holds and does not use. The result is its size."""
    before = torch.cuda.memory_reserved(device)
    torch.cuda.empty_cache()
    return before - torch.cuda.memory_reserved(device)


class Offload:
    """Weights never change, so they are copied to the host once, here. The pool's contents are not kept."""

    def __init__(self, weights: Mapping[str, Tensor], pool_bytes: int, device: torch.device) -> None:
        self._device = device
        self._step_bytes = empty_cache(device)  # which the largest step had reserved
        sizes = (-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in weights.values())
        *offsets, total = itertools.accumulate(sizes, initial=0)
        self._places = {name: (TensorSpec.of(weights[name]), at) for name, at in zip(weights, offsets, strict=True)}
        if total > (available := psutil.virtual_memory().available):
            raise RankError(f"its weights take {total / 1e9:.2f} GB, and the host has {available / 1e9:.2f} GB free")
        self._host = PinnedMemory(total)
        for name, (spec, offset) in self._places.items():
            spec.inside(self._host.tensor, offset).copy_(weights[name])
        self._weights, self._pool = VirtualMemory(total, device), VirtualMemory(pool_bytes, device)

    @property
    def mapped_bytes(self) -> int:
        return self._weights.mapped_bytes + self._pool.mapped_bytes

    def replace_originals(self) -> tuple[dict[str, Tensor], Tensor]:
        """The weights and the pool's bytes at their new addresses. Drop the old ones first, and every CUDA graph."""
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()  # each would keep a whole cached segment
        torch.cuda.empty_cache()
        self._map()
        whole = self._weights.tensor()
        return {name: spec.inside(whole, offset) for name, (spec, offset) in self._places.items()}, self._pool.tensor()

    def release(self) -> None:
        self._weights.unmap()
        self._pool.unmap()
        torch.cuda.empty_cache()

    def restore(self) -> str:
        """Take everything back. If the GPU has no room, take nothing, and say why."""
        try:
            self._map()
            torch.empty(self._step_bytes, dtype=torch.uint8, device=self._device)  # PyTorch keeps it for the steps
        except torch.OutOfMemoryError:
            self.release()
            needed = self._weights.nbytes + self._pool.nbytes + self._step_bytes
            free, _ = torch.cuda.mem_get_info(self._device)
            return f"it needs {needed / 1e9:.2f} GB of {self._device}, which has {free / 1e9:.2f} GB free"
        torch.cuda.synchronize(self._device)
        return ""

    def close(self) -> None:
        self._weights.close()
        self._pool.close()
        self._host.close()

    def _map(self) -> None:
        self._weights.map()
        self._weights.tensor().copy_(self._host.tensor, non_blocking=True)
        self._pool.map()
