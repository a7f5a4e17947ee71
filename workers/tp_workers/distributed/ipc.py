"""GPU memory that the other processes of a node can map."""

from __future__ import annotations

from typing import Any

import torch
from cupy.cuda import runtime
from torch import Tensor

_PAGE = 2 << 20  # CUDA shares whole pages, so a smaller allocation would expose its neighbours


class IpcMemory:
    """Zeros on the current device. It is not PyTorch's, whose allocations cannot all be shared, nor given back."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self._nbytes = -(-nbytes // _PAGE) * _PAGE
        self._address = runtime.malloc(self._nbytes)
        self._mapped: list[int] = []
        self.words: Tensor = torch.as_tensor(self, device=device).zero_()
        self.handle: bytes = runtime.ipcGetMemHandle(self._address)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"shape": (self._nbytes // 8,), "typestr": "<i8", "data": (self._address, False), "version": 2}

    def map(self, handle: bytes) -> int:
        """The address here of another process's memory. Raises `RuntimeError` if this GPU cannot reach it."""
        self._mapped.append(runtime.ipcOpenMemHandle(handle, runtime.cudaIpcMemLazyEnablePeerAccess))
        return self._mapped[-1]

    def unmap_all(self) -> None:
        while self._mapped:
            runtime.ipcCloseMemHandle(self._mapped.pop())

    def free(self) -> None:
        """Only once no other process has it mapped."""
        del self.words
        runtime.free(self._address)
