"""Triton functions that the tensor-core kernels for quantised weights share."""

import triton
import triton.language as tl

from tp_plugins.gemm.waiting import await_input

_BAND = tl.constexpr(8)  # blocks of tokens that run together, so that they and the weights which they read stay in L2


@triton.jit
def start(
    weight: tl.tensor, flags: tl.tensor, tokens: tl.tensor, N: tl.constexpr, BYTES: tl.constexpr, SPAN: tl.constexpr,
    BT: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Wait for the input, and give this block's channels and tokens. A split is SPAN of a weight row's BYTES."""
    PER_BAND: tl.constexpr = _BAND * ((N + BN - 1) // BN)
    band, index = tl.program_id(0) // PER_BAND * _BAND, tl.program_id(0) % PER_BAND
    height = tl.minimum(tl.cdiv(tokens, BT) - band, _BAND)
    channel, first = index // height * BN, tl.program_id(1) * SPAN
    corner = weight + channel.to(tl.int64) * BYTES + first
    await_input(flags, corner, tl.minimum(N - channel, BN), tl.minimum(BYTES - first, SPAN), BYTES, PDL)
    return channel + tl.arange(0, BN), (band + index % height) * BT + tl.arange(0, BT)


@triton.jit
def store(
    y: tl.tensor, total: tl.tensor, n: tl.tensor, t: tl.tensor, tokens: tl.tensor, N: tl.constexpr, SPLITS: tl.constexpr
) -> None:
    """total [channels, tokens] -> this block's split of y [tokens, SPLITS, N]."""
    at = y + (t.to(tl.int64)[None, :] * SPLITS + tl.program_id(1)) * N + n[:, None]
    tl.store(at, total, (t[None, :] < tokens) & (n[:, None] < N))
