"""Host memory for adapters that have left the device."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

SLAB_BYTES = 64 << 20


class HostTier:
    """Pinning is slow, so memory is taken in slabs and never given back. An adapter fills whichever gaps come first.

    No byte is lost to fragmentation, so the slabs stay within the budget that the driver keeps to, rounded up.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._slabs: list[Tensor] = []
        self._gaps: list[tuple[int, int, int]] = []  # slab, start, stop; in order
        self._kept: dict[int, list[tuple[int, int, int]]] = {}

    def put(self, version: int, buffer: Tensor) -> None:
        """Copies run on the current stream."""
        while sum(stop - start for _, start, stop in self._gaps) < len(buffer):
            self._slabs.append(torch.empty(SLAB_BYTES, dtype=torch.uint8, pin_memory=self._device.type == "cuda"))
            self._gaps.append((len(self._slabs) - 1, 0, SLAB_BYTES))
        extents, needed = [], len(buffer)
        while needed:
            slab, start, stop = self._gaps.pop(0)
            if stop - start > needed:
                self._gaps.insert(0, (slab, start + needed, stop))
                stop = start + needed
            extents.append((slab, start, stop))
            needed -= stop - start
        self._kept[version] = extents
        for host, part in self._pairs(version, buffer):
            host.copy_(part, non_blocking=True)

    def get(self, version: int, buffer: Tensor) -> None:
        for host, part in self._pairs(version, buffer):
            part.copy_(host, non_blocking=True)

    def forget(self, version: int) -> None:
        merged: list[tuple[int, int, int]] = []
        for slab, start, stop in sorted(self._gaps + self._kept.pop(version, [])):
            if merged and (merged[-1][0], merged[-1][2]) == (slab, start):
                start = merged.pop()[1]
            merged.append((slab, start, stop))
        self._gaps = merged

    def _pairs(self, version: int, buffer: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        done = 0
        for slab, start, stop in self._kept[version]:
            yield self._slabs[slab][start:stop], buffer[done : done + stop - start]
            done += stop - start
