"""The split-K GEMM for decode steps, whose time is that of reading the weight once."""

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.gemm.prefetch import prefetch_and_wait
from tp_plugins.gemm.tiling import split_k_tiling


@triton.jit(do_not_specialize=["num_tokens"])
def _split_k_gemm(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, y_ptr: tl.tensor, flags_ptr: tl.tensor, num_tokens: tl.int32,
    N: tl.constexpr, K: tl.constexpr, SPLITS: tl.constexpr, SPAN: tl.constexpr,
    BT: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """x [tokens, K], weight [N, K] -> y [tokens, SPLITS, N].

    It computes W x^T, so the few tokens lie along the MMA's short axis. Splitting K gives every SM a thread block, and
    the epilogue sums the splits.
    """
    SIZE: tl.constexpr = weight_ptr.dtype.element_ty.primitive_bitwidth // 8
    channel, split = tl.program_id(0) * BN, tl.program_id(1)
    n, t = channel + tl.arange(0, BN), tl.arange(0, BT)
    rows = weight_ptr + (n % N).to(tl.int64)[:, None] * K
    corner = weight_ptr + channel.to(tl.int64) * K + split * SPAN
    prefetch_and_wait(
        flags_ptr, corner, tl.minimum(N - channel, BN), tl.minimum(K - split * SPAN, SPAN) * SIZE, K * SIZE, PDL
    )
    acc = tl.zeros((BN, BT), tl.float32)
    for done in range(0, SPAN, BK):
        k = split * SPAN + done + tl.arange(0, BK)
        if SPAN * SPLITS == K:
            w = tl.load(rows + k[None, :], eviction_policy="evict_first")
            v = tl.load(x_ptr + t[None, :] * K + k[:, None], t[None, :] < num_tokens, 0.0)
        else:
            w = tl.load(rows + k[None, :], k[None, :] < K, 0.0, eviction_policy="evict_first")
            v = tl.load(x_ptr + t[None, :] * K + k[:, None], (t[None, :] < num_tokens) & (k[:, None] < K), 0.0)
        acc = tl.dot(w, v, acc, input_precision="ieee")
    tl.store(y_ptr + (t[None, :] * SPLITS + split) * N + n[:, None], acc, (t[None, :] < num_tokens) & (n[:, None] < N))


def split_k_gemm(batch: ForwardBatch, x: Tensor, weight: Tensor, y: Tensor) -> None:
    tokens, (width, depth) = x.shape[0], weight.shape
    roomy = batch.launcher.roomy and batch.rank_block <= 32  # higher ranks' shrink needs the room
    tiling = split_k_tiling(tokens, width, depth, x.element_size(), roomy)
    assert tiling is not None
    batch.launcher(
        _split_k_gemm, tiling.grid(tokens, width), x, weight, y, batch.flags, tokens, **tiling.constants(width, depth)
    )
