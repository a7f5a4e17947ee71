"""The layouts of 4-bit weights: QServe's, which checkpoints use, and the one that our kernels read."""

from __future__ import annotations

import torch
from torch import Tensor

from tp_plugins.quantize import GROUP

TILE = 32  # rows and columns in one of QServe's tiles


def pack(codes: Tensor) -> Tensor:
    """uint8 [N, K] -> [N, K / 2]. Byte j of a group holds its input j in the low half, and j + 64 in the high half.

    Masking a word then gives four neighbouring inputs, as the int8 instructions want them.
    """
    low, high = codes.unflatten(1, (-1, 2, GROUP // 2)).unbind(2)
    return (low | high << 4).flatten(1)


def unpack(packed: Tensor) -> Tensor:
    groups = packed.unflatten(1, (-1, GROUP // 2))
    return torch.cat([groups & 15, groups >> 4], dim=2).flatten(1)


def pack_groups(steps: Tensor, floors: Tensor) -> Tensor:
    """One int16 for each group, whose int8 weights are code * step + floor: the floor above the unsigned step."""
    return floors.to(torch.int16) * 256 + steps.to(torch.int16)


def unpack_groups(groups: Tensor) -> tuple[Tensor, Tensor]:
    return groups & 255, groups >> 8


def unpack_qserve(qweight: Tensor) -> Tensor:
    """QServe's bytes, declared as [N, K / 2], -> uint8 [N, K].

    A tile's bytes run over (row % 8, column // 4 % 4, column // 16, row // 8 % 2, column % 4), and the high half of
    each belongs to the row 16 further down.
    """
    rows, half = qweight.shape
    tiles = qweight.view(torch.uint8).view(rows // TILE, 2 * half // TILE, 8, 4, 2, 2, 4)
    return torch.stack([tiles & 15, tiles >> 4]).permute(1, 0, 6, 3, 2, 5, 4, 7).reshape(rows, 2 * half)


def unpermute_channels(table: Tensor, run: int) -> Tensor:
    """[groups, N], with each `run` of channels in the order 0, 8, ..., 1, 9, ... -> [N, groups]."""
    return (table.unflatten(1, (-1, 8, run // 8)).transpose(2, 3).flatten(1) if run else table).T
