"""Where tensors come from. The driver describes them, and each rank reads only its own ranges."""

from __future__ import annotations

import math
import os
import zlib
from collections.abc import Iterator

import msgspec
import torch
from torch import Tensor

from tp_plugins.errors import ModelError
from tp_plugins.tensors import bytes_of, dtype_of, name_of

_CHUNK_BYTES = 32 << 20


class Range(msgspec.Struct, frozen=True, array_like=True):
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def slice(self) -> slice:
        return slice(self.start, self.stop)

    def scaled(self, factor: int) -> Range:
        return Range(self.start * factor, self.stop * factor)


class Files:
    """Reads byte ranges of the files that this machine can see."""

    def read_into(self, path: str, offset: int, target: memoryview) -> None:
        try:
            with open(path, "rb", buffering=0) as file:
                while len(target):
                    count = os.preadv(file.fileno(), [target], offset)
                    if not count:
                        raise ModelError(f"{path} ends at byte {offset}, inside a tensor; download it again")
                    target, offset = target[count:], offset + count
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror}") from error


class _Source(msgspec.Struct, frozen=True, tag=True):
    shape: tuple[int, ...]
    dtype: str

    def chunks(self, rows: Range, files: Files, device: torch.device) -> Iterator[Tensor]:
        """Consecutive runs of these rows, in the stored type."""
        raise NotImplementedError


class FileTensor(_Source, frozen=True):
    """A row-major tensor at a byte offset in a file."""

    path: str
    offset: int

    def chunks(self, rows: Range, files: Files, device: torch.device) -> Iterator[Tensor]:
        dtype = dtype_of(self.dtype)
        row_bytes = math.prod(self.shape[1:]) * dtype.itemsize
        step = max(1, _CHUNK_BYTES // max(row_bytes, 1))
        for start in range(rows.start, rows.stop, step):
            chunk = torch.empty(min(step, rows.stop - start), *self.shape[1:], dtype=dtype)
            files.read_into(self.path, self.offset + start * row_bytes, bytes_of(chunk))
            yield chunk


class InlineTensor(_Source, frozen=True):
    """A tensor that travels in the message."""

    data: bytes

    @classmethod
    def of(cls, tensor: Tensor) -> InlineTensor:
        return cls(tuple(tensor.shape), name_of(tensor.dtype), bytes(bytes_of(tensor.detach().cpu().contiguous())))

    def tensor(self) -> Tensor:
        result = torch.empty(self.shape, dtype=dtype_of(self.dtype))
        bytes_of(result)[:] = self.data
        return result

    def chunks(self, rows: Range, files: Files, device: torch.device) -> Iterator[Tensor]:
        yield torch.atleast_1d(self.tensor())[rows.slice]


class RandomTensor(_Source, frozen=True):
    """Normal values that depend on the name and the kind of device, but not on the sharding.

    Bytes are uniform, within `std` of `mean`.
    """

    name: str
    mean: float
    std: float

    def chunks(self, rows: Range, files: Files, device: torch.device) -> Iterator[Tensor]:
        generator = torch.Generator(device).manual_seed(zlib.crc32(self.name.encode()))
        whole = torch.empty(self.shape, dtype=dtype_of(self.dtype), device=device)
        if whole.dtype == torch.uint8:
            whole.random_(int(self.mean - self.std), int(self.mean + self.std) + 1, generator=generator)
        else:
            whole.normal_(self.mean, self.std, generator=generator)
        yield whole[rows.slice]


Source = FileTensor | InlineTensor | RandomTensor


class Slice(msgspec.Struct, frozen=True):
    """Some rows and columns of a source. None means all of them."""

    source: Source
    rows: Range | None = None
    columns: Range | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        first, *rest = self.source.shape or (1,)
        rows = first if self.rows is None else len(self.rows)
        return (rows, *rest) if self.columns is None else (rows, len(self.columns), *rest[1:])

    def read_into(self, target: Tensor, files: Files) -> None:
        """Fill `target`, converting to its type, with little more memory than its own."""
        rows, done = self.rows if self.rows is not None else Range(0, self.shape[0]), 0
        for chunk in self.source.chunks(rows, files, target.device):
            target[done : done + len(chunk)] = chunk if self.columns is None else chunk[:, self.columns.slice]
            done += len(chunk)

    def read(self, files: Files, dtype: torch.dtype, device: torch.device) -> Tensor:
        target = torch.empty(self.shape, dtype=dtype, device=device)
        self.read_into(target, files)
        return target
