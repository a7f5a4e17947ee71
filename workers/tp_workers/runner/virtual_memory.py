"""GPU memory that can be given back and taken again at the same address, which CUDA graphs have recorded."""

from __future__ import annotations

import ctypes
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from tp_plugins.errors import RankError


class VirtualMemory:
    """A range of addresses. It has memory behind it from `map` to `unmap`, with undefined contents."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.nbytes, self._device = nbytes, device
        self._properties, self._access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for owner in (self._properties, self._access):
            owner.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            owner.location.id = torch.cuda.current_device() if device.index is None else device.index
        recommended = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        page = int(_call(driver.cuMemGetAllocationGranularity, self._properties, recommended))
        self._size = -(-nbytes // page) * page
        self._address = _call(driver.cuMemAddressReserve, self._size, page, 0, 0)
        self.mapped_bytes = 0

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"shape": (self.nbytes,), "typestr": "|u1", "data": (int(self._address), False), "version": 2}

    def tensor(self) -> Tensor:
        """Its bytes. Make it, and use it, only while it is mapped."""
        return torch.as_tensor(self, device=self._device)

    def map(self) -> None:
        """Raises `torch.OutOfMemoryError` if the GPU has no room."""
        handle = _call(driver.cuMemCreate, self._size, self._properties, 0)
        try:
            _call(driver.cuMemMap, self._address, self._size, 0, handle, 0)
        finally:
            _call(driver.cuMemRelease, handle)  # the memory now lasts exactly as long as the mapping
        self.mapped_bytes = self._size
        _call(driver.cuMemSetAccess, self._address, self._size, [self._access], 1)

    def unmap(self) -> None:
        if self.mapped_bytes:
            torch.cuda.synchronize(self._device)
            _call(driver.cuMemUnmap, self._address, self._size)
            self.mapped_bytes = 0

    def close(self) -> None:
        self.unmap()
        _call(driver.cuMemAddressFree, self._address, self._size)


class PinnedMemory:
    """Host bytes. PyTorch's own pinned memory is rounded up to a power of two, and is never given back."""

    def __init__(self, nbytes: int) -> None:
        try:
            self._address = int(_call(driver.cuMemHostAlloc, nbytes, 0))
        except torch.OutOfMemoryError:
            raise RankError(f"cannot pin {nbytes / 1e9:.2f} GB of host memory") from None
        self.tensor = torch.frombuffer((ctypes.c_uint8 * nbytes).from_address(self._address), dtype=torch.uint8)

    def close(self) -> None:
        del self.tensor
        _call(driver.cuMemFreeHost, self._address)


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        kind = torch.OutOfMemoryError if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY else RankError
        raise kind(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None
