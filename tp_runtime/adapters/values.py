"""The driver's only work on an adapter's numbers: unpickling, writing them out, and checking them at load."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from tp_plugins.errors import AdapterError, ModelError
from tp_plugins.tensors import bytes_of, dtype_of, name_of
from tp_workers.protocol.adapter_messages import Stored
from tp_workers.weights.sources import Files, FileTensor, Range, Slice, Source

_CPU = torch.device("cpu")
_COMPARED_VALUES = 1 << 23  # at a time
Key = TypeVar("Key")


def unpickle(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle may raise anything
        raise AdapterError(f"{path.name} is cut short, or holds more than tensors ({type(error).__name__})") from error


def check_tensors(given: Any) -> dict[str, Tensor]:
    if not isinstance(given, Mapping):
        raise AdapterError(f"expected a mapping from names to tensors, not {type(given).__name__}")
    for key, tensor in given.items():
        plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta
        if not isinstance(key, str) or not plain:
            raise AdapterError(f"{key!r:.200} must be a name for a dense tensor with data, not {type(tensor).__name__}")
    return dict(given)


def lay_out(tensors: Mapping[Key, Tensor]) -> tuple[dict[Key, Stored], int]:
    """Where `write` will put each tensor, and the size of its file."""
    offsets = [0, *itertools.accumulate(-(-tensor.nbytes // 16) * 16 for tensor in tensors.values())]
    places = zip(tensors.items(), offsets, strict=False)
    return {key: Stored(at, tuple(tensor.shape), name_of(tensor.dtype)) for (key, tensor), at in places}, offsets[-1]


def write(tensors: Mapping[Key, Tensor], path: str) -> None:
    with open(path, "wb") as file:
        for tensor in tensors.values():
            file.write(bytes_of(tensor.detach().cpu().contiguous()))
            file.write(bytes(-tensor.nbytes % 16))


def check_finite(path: str, tensors: Mapping[str, Stored], dtype: torch.dtype) -> None:
    if any(_fault(path, run, dtype) for run in _runs(tensors.values())):
        for key, stored in tensors.items():
            if fault := _fault(path, stored, dtype):
                raise AdapterError(f"the tensor {key} holds {fault}")


def _runs(tensors: Iterable[Stored]) -> Iterator[Stored]:
    """Neighbours of one type, as one vector."""
    start, stop, dtype = 0, 0, "uint8"
    for one in [*sorted(tensors, key=lambda stored: stored.offset), Stored(-1, (), "uint8")]:
        if (one.offset, one.dtype) != (stop, dtype):
            yield Stored(start, ((stop - start) // dtype_of(dtype).itemsize,), dtype)
            start, dtype = one.offset, one.dtype
        stop = one.offset + math.prod(one.shape) * dtype_of(dtype).itemsize


def _fault(path: str, stored: Stored, dtype: torch.dtype) -> str:
    for chunk in _source(path, stored).chunks(Range(0, stored.shape[0]), Files(), _CPU):
        bounds = torch.stack(chunk.aminmax())
        if not bounds.to(dtype).isfinite().all():
            return f"values too large for {name_of(dtype)}" if bounds.isfinite().all() else "NaN or infinity"
    return ""


def equals(path: str, stored: Stored, source: Source, dtype: torch.dtype) -> bool:
    """Whether an adapter's matrix and the model's are the same in the type that the ranks hold."""
    if stored.shape != source.shape:
        return False
    step, ours = max(1, _COMPARED_VALUES // stored.shape[1]), _source(path, stored)
    parts = (Range(start, min(start + step, stored.shape[0])) for start in range(0, stored.shape[0], step))
    try:
        return all(
            torch.equal(*(Slice(one, rows).read(Files(), dtype, _CPU) for one in (ours, source))) for rows in parts
        )
    except ModelError:  # the model's files may have gone since it loaded
        return False


def transposes(path: str, first: Stored, second: Stored) -> bool:
    left, right = (Slice(_source(path, one)).read(Files(), torch.float32, _CPU) for one in (first, second))
    return torch.equal(left, right.T)


def _source(path: str, stored: Stored) -> FileTensor:
    return FileTensor(stored.shape, stored.dtype, path, stored.offset)
