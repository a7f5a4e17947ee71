"""Triton functions that the tensor-core kernels for quantised weights share."""

import triton
import triton.language as tl

from tp_plugins.primitives import prefetch, release, wait

_BAND = tl.constexpr(8)  # blocks of tokens that run together, so that they and the weights which they read stay in L2


@triton.jit
def place(tokens: tl.tensor, N: tl.constexpr, BT: tl.constexpr, BN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This block's output channels and tokens."""
    PER_BAND: tl.constexpr = _BAND * ((N + BN - 1) // BN)
    first, index = tl.program_id(0) // PER_BAND * _BAND, tl.program_id(0) % PER_BAND
    height = tl.minimum(tl.cdiv(tokens, BT) - first, _BAND)
    return index // height * BN + tl.arange(0, BN), (first + index % height) * BT + tl.arange(0, BT)


@triton.jit
def start(rows: tl.tensor, first: tl.tensor, BYTES: tl.constexpr, LINES: tl.constexpr, PDL: tl.constexpr) -> None:
    """Ask for each row's weights from byte `first` on, and wait for the input."""
    if LINES > 0:
        prefetch(rows + tl.minimum(first + tl.arange(0, LINES) * 128, BYTES - 1)[None, :], PDL)
    wait(PDL)
    release(PDL)


@triton.jit
def store(
    y: tl.tensor, total: tl.tensor, n: tl.tensor, t: tl.tensor, tokens: tl.tensor, N: tl.constexpr, SPLITS: tl.constexpr
) -> None:
    """total [channels, tokens] -> this block's split of y [tokens, SPLITS, N]."""
    at = y + (t.to(tl.int64)[None, :] * SPLITS + tl.program_id(1)) * N + n[:, None]
    tl.store(at, total, (t[None, :] < tokens) & (n[:, None] < N))
