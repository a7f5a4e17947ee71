"""A GEMM for a few tokens, where the time is that of reading the weight once."""

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.gemm.tiling import skinny_tiling
from tp_plugins.gemm.waiting import await_input


@triton.jit(do_not_specialize=["tokens"])
def _skinny_gemm(
    x: tl.tensor, weight: tl.tensor, y: tl.tensor, flags: tl.tensor, tokens: tl.int32,
    N: tl.constexpr, K: tl.constexpr, SPLITS: tl.constexpr, SPAN: tl.constexpr,
    BT: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """x [tokens, K], weight [N, K] -> y [tokens, SPLITS, N].

    The weight is the tensor core's tall operand, so few tokens waste little of it.
    """
    SIZE: tl.constexpr = weight.dtype.element_ty.primitive_bitwidth // 8
    channel, split = tl.program_id(0) * BN, tl.program_id(1)
    n, t = channel + tl.arange(0, BN), tl.arange(0, BT)
    rows = weight + (n % N).to(tl.int64)[:, None] * K
    corner = weight + channel.to(tl.int64) * K + split * SPAN
    await_input(flags, corner, tl.minimum(N - channel, BN), tl.minimum(K - split * SPAN, SPAN) * SIZE, K * SIZE, PDL)
    total = tl.zeros((BN, BT), tl.float32)
    for done in range(0, SPAN, BK):
        k = split * SPAN + done + tl.arange(0, BK)
        if SPAN * SPLITS == K:
            w = tl.load(rows + k[None, :], eviction_policy="evict_first")
            v = tl.load(x + t[None, :] * K + k[:, None], t[None, :] < tokens, 0.0)
        else:
            w = tl.load(rows + k[None, :], k[None, :] < K, 0.0, eviction_policy="evict_first")
            v = tl.load(x + t[None, :] * K + k[:, None], (t[None, :] < tokens) & (k[:, None] < K), 0.0)
        total = tl.dot(w, v, total, input_precision="ieee")
    tl.store(y + (t[None, :] * SPLITS + split) * N + n[:, None], total, (t[None, :] < tokens) & (n[:, None] < N))


def skinny_gemm(batch: ForwardBatch, x: Tensor, weight: Tensor, y: Tensor) -> None:
    tokens, (width, depth) = x.shape[0], weight.shape
    tiling = skinny_tiling(tokens, width, depth, x.element_size())
    assert tiling is not None
    batch.launcher(
        _skinny_gemm, tiling.grid(tokens, width), x, weight, y, batch.flags, tokens, **tiling.constants(width, depth)
    )
