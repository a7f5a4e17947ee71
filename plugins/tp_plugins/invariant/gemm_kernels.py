"""Split-K for any number of tokens: the decode kernel up to its limit, and large tiles beyond."""

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.gemm.kernels import _split_k_gemm
from tp_plugins.gemm.tiling import Tiling, split_k_tiling
from tp_plugins.primitives import release, wait

_BAND_TOKENS = tl.constexpr(2048)
_MANY_TOKENS = 1024


@triton.jit(do_not_specialize=["num_tokens"])
def _tiled_gemm(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, y_ptr: tl.tensor, num_tokens: tl.int32,
    N: tl.constexpr, K: tl.constexpr, SPLITS: tl.constexpr, SPAN: tl.constexpr,
    BT: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """x [tokens, K], weight [N, K] -> y [tokens, SPLITS, N], as W x^T like `_split_k_gemm`.

    Thread blocks go through the tokens a band at a time, so that those which run together share their reads in L2.
    """
    BAND: tl.constexpr = _BAND_TOKENS // BT
    TILES_N: tl.constexpr = (N + BN - 1) // BN
    first, within = tl.program_id(0) // (BAND * TILES_N) * BAND, tl.program_id(0) % (BAND * TILES_N)
    height, split = tl.minimum(tl.cdiv(num_tokens, BT) - first, BAND), tl.program_id(1)
    t, n = (first + within % height) * BT + tl.arange(0, BT), within // height * BN + tl.arange(0, BN)
    k = split * SPAN + tl.arange(0, BK)
    w_ptrs = weight_ptr + tl.minimum(n, N - 1).to(tl.int64)[:, None] * K + k[None, :]
    x_ptrs = x_ptr + tl.minimum(t, num_tokens - 1).to(tl.int64)[None, :] * K + k[:, None]
    wait(PDL)
    release(PDL)
    acc = tl.zeros((BN, BT), tl.float32)
    for done in range(0, SPAN, BK):
        if SPAN * SPLITS == K:
            w, v = tl.load(w_ptrs), tl.load(x_ptrs)
        else:
            w, v = tl.load(w_ptrs, k[None, :] + done < K, 0.0), tl.load(x_ptrs, k[:, None] + done < K, 0.0)
        acc = tl.dot(w, v, acc, input_precision="ieee")
        w_ptrs, x_ptrs = w_ptrs + BK, x_ptrs + BK
    at = y_ptr + (t.to(tl.int64)[None, :] * SPLITS + split) * N + n[:, None]
    tl.store(at, acc, (t[None, :] < num_tokens) & (n[:, None] < N))


def fixed_split_gemm(batch: ForwardBatch, x: Tensor, weight: Tensor, y: Tensor, span: int) -> None:
    """Every tile has at least 64 outputs and 4 warps, so that all take the same kind of MMA instruction."""
    tokens, (width, depth), itemsize = len(x), weight.shape, x.element_size()
    splits = triton.cdiv(depth, span)
    if tuned := split_k_tiling(tokens, width, depth, itemsize):
        tiling = Tiling(tuned.tokens, 64, tuned.depth, splits, tuned.stages if tuned.width == 64 else 3, warps=4)
        kernel, arguments = _split_k_gemm, (x, weight, y, batch.flags, tokens)
    else:
        roomy = batch.launcher.roomy
        block_tokens = 256 if tokens > _MANY_TOKENS and roomy and itemsize == 2 else 128
        tiling = Tiling(block_tokens, 128, 128 // itemsize, splits, stages=4 if roomy else 3, warps=8)
        kernel, arguments = _tiled_gemm, (x, weight, y, tokens)  # type: ignore[assignment]
    batch.launcher(kernel, tiling.grid(tokens, width), *arguments, **tiling.constants(width, depth) | {"SPAN": span})
