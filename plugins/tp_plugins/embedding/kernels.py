"""The embedding lookup. It resolves the previous step's tokens itself, so they never leave the GPU."""

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import Batch
from tp_plugins.primitives import only_if, release, wait


@triton.jit
def _look_up(
    weight: tl.tensor, out: tl.tensor, tokens: tl.tensor, previous: tl.tensor,
    FIRST_ID: tl.constexpr, V: tl.constexpr, N: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    wait(PDL)
    release(PDL)
    row, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BN + tl.arange(0, BN)
    token = tl.load(tokens + row)
    local = tl.where(token < 0, tl.load(previous - 1 - token, token < 0, 0), token).to(tl.int64) - FIRST_ID
    owned = only_if(n < N, (local >= 0) & (local < V))
    tl.store(out + row * N + n, tl.load(weight + local * N + n, owned, 0.0), n < N)


def look_up(batch: Batch, weight: Tensor, out: Tensor, first_id: int) -> None:
    tokens, width = out.shape
    batch.launcher(
        _look_up, (tokens, triton.cdiv(width, 1024)), weight, out, batch.tokens, batch.previous,
        FIRST_ID=first_id, V=len(weight), N=width, BN=1024,
    )  # fmt: skip
