"""Scale, tanh and cap in one pass over the logits."""

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.primitives import release, tanh, wait
from tp_plugins.soft_cap import SoftCap

_BLOCK = 2048


@triton.jit
def _soft_cap(
    x_ptr: tl.tensor, out_ptr: tl.tensor, N: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr, BN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """x [tokens, N] -> out [tokens, N]."""
    release(PDL)
    row, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BN + tl.arange(0, BN)
    wait(PDL)
    x = tl.load(x_ptr + row * N + n, n < N, 0.0).to(tl.float32) * SCALE
    if CAP != 0:
        x = CAP * tanh(x * (1 / CAP))
    tl.store(out_ptr + row * N + n, x, n < N)


def soft_cap(batch: ForwardBatch, plugin: SoftCap, x: Tensor, out: Tensor) -> None:
    tokens, width = x.shape
    batch.launcher(
        _soft_cap, (tokens, triton.cdiv(width, _BLOCK)), x, out, N=width, SCALE=plugin.scale, CAP=plugin.cap, BN=_BLOCK
    )
