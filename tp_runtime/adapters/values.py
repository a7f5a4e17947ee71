"""The driver's work on an adapter's values: unpickling, and checking them at load."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tp_plugins.errors import AdapterError
from tp_plugins.tensors import dtype_of, name_of
from tp_workers.protocol.adapter_messages import Stored
from tp_workers.weights.sources import Files, FileTensor, Range, Slice

_CPU = torch.device("cpu")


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


def check_finite(path: str, tensors: Mapping[str, Stored], dtype: torch.dtype) -> None:
    if any(_bad_values(path, run, dtype) for run in _contiguous_runs(tensors.values())):
        for key, stored in tensors.items():
            if fault := _bad_values(path, stored, dtype):
                raise AdapterError(f"the tensor {key} holds {fault}")


def _contiguous_runs(tensors: Iterable[Stored]) -> Iterator[Stored]:
    """Adjacent tensors of one dtype, as one vector that is checked in a single pass."""
    start, stop, dtype = 0, 0, "uint8"
    for stored in [*sorted(tensors, key=lambda stored: stored.offset), Stored(-1, (), "uint8")]:
        if (stored.offset, stored.dtype) != (stop, dtype):
            yield Stored(start, ((stop - start) // dtype_of(dtype).itemsize,), dtype)
            start, dtype = stored.offset, stored.dtype
        stop = stored.offset + math.prod(stored.shape) * dtype_of(dtype).itemsize


def _bad_values(path: str, stored: Stored, dtype: torch.dtype) -> str:
    for chunk in source(path, stored).chunks(Range(0, stored.shape[0]), Files(), _CPU):
        bounds = torch.stack(chunk.aminmax())
        if not bounds.to(dtype).isfinite().all():
            return f"values too large for {name_of(dtype)}" if bounds.isfinite().all() else "NaN or infinity"
    return ""


def transposes(path: str, first: Stored, second: Stored) -> bool:
    left, right = (Slice(source(path, stored)).read(Files(), torch.float32, _CPU) for stored in (first, second))
    return torch.equal(left, right.T)


def source(path: str, stored: Stored) -> FileTensor:
    return FileTensor(stored.shape, stored.dtype, path, stored.offset)
