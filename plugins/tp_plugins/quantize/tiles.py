"""Triton functions that the tensor-core kernels for quantised weights share."""

import triton
import triton.language as tl

from tp_plugins.gemm.prefetch import prefetch_and_wait

_BAND = tl.constexpr(8)  # token tiles that are scheduled together, so that they and their weights stay in L2


@triton.jit
def start_tile(
    weight_ptr: tl.tensor, flags_ptr: tl.tensor, num_tokens: tl.tensor, N: tl.constexpr, BYTES: tl.constexpr,
    SPAN: tl.constexpr, BT: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Wait for the input, and give this thread block's channels and tokens. A split is SPAN of a weight row's BYTES."""
    PER_BAND: tl.constexpr = _BAND * ((N + BN - 1) // BN)
    band, index = tl.program_id(0) // PER_BAND * _BAND, tl.program_id(0) % PER_BAND
    height = tl.minimum(tl.cdiv(num_tokens, BT) - band, _BAND)
    channel, first = index // height * BN, tl.program_id(1) * SPAN
    corner = weight_ptr + channel.to(tl.int64) * BYTES + first
    prefetch_and_wait(flags_ptr, corner, tl.minimum(N - channel, BN), tl.minimum(BYTES - first, SPAN), BYTES, PDL)
    return channel + tl.arange(0, BN), (band + index % height) * BT + tl.arange(0, BT)


@triton.jit
def store_tile(
    y_ptr: tl.tensor, acc: tl.tensor, n: tl.tensor, t: tl.tensor, num_tokens: tl.tensor, N: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """acc [channels, tokens] -> this thread block's split of y [tokens, SPLITS, N]."""
    at = y_ptr + (t.to(tl.int64)[None, :] * SPLITS + tl.program_id(1)) * N + n[:, None]
    tl.store(at, acc, (t[None, :] < num_tokens) & (n[:, None] < N))
