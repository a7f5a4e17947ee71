"""Converts between tensors and what messages carry: names of dtypes, bytes and lists."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def dtype_of(name: str) -> torch.dtype:
    return getattr(torch, name)


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous host tensor."""
    return tensor.reshape(-1).view(torch.uint8).numpy().data


def to_device(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Copy a list or array without waiting for the stream."""
    host = torch.as_tensor(values, dtype=dtype)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host
