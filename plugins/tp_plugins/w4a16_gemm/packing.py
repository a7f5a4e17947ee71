"""The one layout of 4-bit weights that every W4A16 kernel reads."""

from __future__ import annotations

import torch
from torch import Tensor

PIECE = 32  # inputs whose codes fill 16 bytes, and the smallest group
GROUP_SIZES = (128, 64, PIECE)


def pack(codes: Tensor) -> Tensor:
    """uint8 [N, K] -> int32 [N, K / 8]. Input 8s + 2c + e of a piece is nibble s of half e of its word c.

    A word then holds what one thread gives the tensor core, and masking it leaves a pair of 16-bit neighbours.
    """
    low, high = codes.unflatten(1, (-1, 2, 2, 8)).unbind(3)
    return (low | high << 4).transpose(2, 3).contiguous().flatten(1).view(torch.int32)


def unpack(words: Tensor) -> Tensor:
    pairs = words.view(torch.uint8).unflatten(1, (-1, 8, 2)).transpose(2, 3)
    return torch.stack([pairs & 15, pairs >> 4], dim=3).flatten(1)


def pack_groups(scales: Tensor, zeros: Tensor) -> Tensor:
    """One int32 for each group: its scale as float32, with the zero point in place of the last four bits.

    A 16-bit scale has nothing in those bits.
    """
    return scales.float().view(torch.int32) & -16 | zeros.int()


def unpack_groups(groups: Tensor) -> tuple[Tensor, Tensor]:
    return (groups & -16).view(torch.float32), groups & 15
