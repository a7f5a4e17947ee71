"""Writes tensors in memory to an adapter's file. A trainer does this at every step, so each byte is moved once."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from tp_plugins.errors import AdapterError
from tp_plugins.tensors import bytes_of, dtype_of, name_of
from tp_workers.protocol.adapter_messages import Stored

_FACTOR = re.compile(r"\.lora_(embedding_)?[AB](\.|$)")
_RUN_BYTES = 16 << 20  # that a thread copies, checks and writes at a time
_THREADS = 4


def lay_out(tensors: Mapping[str, Tensor], dtype: torch.dtype) -> tuple[dict[str, Stored], int]:
    """Where `write` will put each tensor, and the size of its file.

    PEFT trains A and B in float32. The ranks would round them to the model's `dtype`, so they are stored in it.
    """
    stored, size = {}, 0
    for key, tensor in tensors.items():
        wide = tensor.is_floating_point() and tensor.itemsize > dtype.itemsize
        kind = dtype if wide and tensor.dim() == 2 and _FACTOR.search(key) else tensor.dtype
        stored[key] = Stored(size, tuple(tensor.shape), name_of(kind))
        size += -(-tensor.numel() * kind.itemsize // 16) * 16
    return stored, size


def write(
    tensors: Mapping[str, Tensor], stored: Mapping[str, Stored], size: int, dtype: torch.dtype, path: str
) -> None:
    """Raises `AdapterError` if a value is not finite in the model's `dtype`."""
    for device in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()  # the threads below have other streams
    with open(path, "wb", buffering=0) as file, ThreadPoolExecutor(_THREADS, "adapter writer") as threads:
        if size and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)  # which makes the writes quicker

        def write_run(keys: list[str], start: int, stop: int) -> None:
            data = bytes_of(_packed({key: tensors[key] for key in keys}, stored, start, stop, dtype))
            while len(data):
                data = data[os.pwrite(file.fileno(), data, stop - len(data)) :]

        for written in [threads.submit(write_run, *run) for run in _runs(stored, size)]:
            written.result()


def _runs(stored: Mapping[str, Stored], size: int) -> Iterator[tuple[list[str], int, int]]:
    """Neighbouring tensors, and their extent in the file. A run is within _RUN_BYTES, or is one tensor."""
    keys, start = list[str](), 0
    ends = [*(one.offset for one in stored.values()), size][1:]
    for (key, place), end in zip(stored.items(), ends, strict=True):
        if keys and end - start > _RUN_BYTES:
            yield keys, start, place.offset
            keys, start = [], place.offset
        keys.append(key)
    if keys:
        yield keys, start, size


@torch.no_grad()
def _packed(
    tensors: Mapping[str, Tensor], stored: Mapping[str, Stored], start: int, stop: int, dtype: torch.dtype
) -> Tensor:
    """A run's bytes on the host. They are gathered and checked where the first tensor is, which on a GPU is quick."""
    device = next(iter(tensors.values())).device if stop - start <= _RUN_BYTES else torch.device("cpu")
    buffer = torch.zeros(stop - start, dtype=torch.uint8, device=device)
    typed = {name: buffer.view(dtype_of(name)) for name in {stored[key].dtype for key in tensors}}
    parts: dict[str, list[Tensor]] = {name: [] for name in typed}
    for key, tensor in tensors.items():
        whole = typed[stored[key].dtype]
        first = (stored[key].offset - start) // whole.itemsize
        parts[stored[key].dtype].append(part := whole[first : first + tensor.numel()])
        part.view(tensor.shape).copy_(tensor)
    each_type = typed.values() if len(typed) == 1 else map(torch.cat, parts.values())
    if not all(_is_finite(values, dtype) for values in each_type):
        key = next(key for key, tensor in tensors.items() if not _is_finite(tensor, dtype))
        fault = f"values too large for {name_of(dtype)}" if tensors[key].isfinite().all() else "NaN or infinity"
        raise AdapterError(f"the tensor {key} holds {fault}")
    return torch.empty_like(buffer, device="cpu", pin_memory=True).copy_(buffer) if buffer.is_cuda else buffer.cpu()


def _is_finite(values: Tensor, dtype: torch.dtype) -> bool:
    return not values.numel() or bool(torch.stack(values.aminmax()).to(dtype).isfinite().all())
