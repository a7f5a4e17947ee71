"""Checks of the toolkit's arguments. Whatever passes them is safe to send to a rank."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from tp_plugins.errors import ConfigError, TpRuntimeError
from tp_plugins.tensors import name_of
from tp_workers.distributed import Group

DTYPES = ("float32", "float16", "bfloat16")
MAX_TOKENS = 65536
MAX_BYTES = 2 << 30  # of a tensor that travels in a message
MAX_LORA_RANK = 1024


def dtype_name(dtype: object, what: str, error: type[TpRuntimeError] = ConfigError) -> str:
    name = name_of(dtype) if isinstance(dtype, torch.dtype) else dtype
    if not isinstance(name, str) or name not in DTYPES:
        raise error(f"{what} is {name!r:.40}, but the toolkit computes in {', '.join(DTYPES)}")
    return name


def integer(
    value: Any, what: str, least: int, most: int | None = None, error: type[TpRuntimeError] = ConfigError
) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise error(f"{what} must be an integer, not {value!r:.40}") from None
    if number < least or (most is not None and number > most):
        raise error(f"{what} is {number}, but must be at least {least}" + (f" and at most {most}" if most else ""))
    return number


def floats(value: object, what: str, dims: tuple[int, ...], error: type[TpRuntimeError] = ConfigError) -> Tensor:
    """A dense floating-point tensor that is not empty, on the host."""
    if not isinstance(value, Tensor) or not value.is_floating_point() or value.is_meta or value.layout != torch.strided:
        found = f"{value.dtype} on {value.device}" if isinstance(value, Tensor) else type(value).__name__
        raise error(f"{what} must be a dense floating-point torch.Tensor, not {found}")
    if value.dim() not in dims or not value.numel():
        wanted = " or ".join(map(str, dims))
        raise error(f"{what} has shape {tuple(value.shape)}, but needs {wanted} dimensions, none of them empty")
    return value.detach().cpu()


def rank_group(ranks: Any) -> Group | None:
    if ranks is None:
        return None
    try:
        group = tuple(sorted(integer(rank, "a rank of tp_group", 0) for rank in ranks))
    except TypeError:
        raise ConfigError(f"tp_group must be a list of ranks, not {ranks!r:.40}") from None
    if not group or len(set(group)) < len(group):
        raise ConfigError(f"tp_group must name at least one rank and none twice, not {list(group)}")
    return group
