"""The embedding lookup. It resolves the previous step's tokens itself, so they never leave the GPU."""

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins import adapter_table
from tp_plugins.batch import ForwardBatch
from tp_plugins.embedding import Embedding
from tp_plugins.primitives import GAIN, RANK, SCALE, WEIGHT, A, B, as_pointer, only_if, release, table_entry, wait

_TOKEN_ROWS = tl.constexpr(adapter_table.TOKEN_ROWS)
_TOKEN_MAP = tl.constexpr(adapter_table.TOKEN_MAP)
_RANK_STEP = tl.constexpr(adapter_table.RANK_ALIGNMENT)


@triton.jit
def _embedding(
    weight_ptr: tl.tensor, out_ptr: tl.tensor, token_ids_ptr: tl.tensor, prev_sampled_ptr: tl.tensor,
    adapter_slots_ptr: tl.tensor, table_ptr: tl.tensor, MODULE: tl.constexpr, MODULES: tl.constexpr,
    FIRST_ID: tl.constexpr, LAST: tl.constexpr, MULTIPLIER: tl.constexpr, V: tl.constexpr, N: tl.constexpr,
    BN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """weight [V, N] -> out [tokens, N]. A token whose adapter leaves the embedding alone reads one table entry more."""
    wait(PDL)
    release(PDL)
    row, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BN + tl.arange(0, BN)
    dtype = weight_ptr.dtype.element_ty
    token = tl.load(token_ids_ptr + row)
    entry = table_entry(table_ptr, tl.load(adapter_slots_ptr + row), MODULE, MODULES)
    local = tl.where(token < 0, tl.load(prev_sampled_ptr - 1 - token, token < 0, 0), token).to(tl.int64) - FIRST_ID
    owned = local >= 0 if LAST else (local >= 0) & (local < V)
    saved, token_map, gain = tl.load(entry + WEIGHT), tl.load(entry + _TOKEN_MAP), tl.load(entry + GAIN)
    rank, index = tl.load(entry + RANK).to(tl.int32), local
    source = tl.where(saved != 0, saved, weight_ptr.to(tl.int64))
    if owned & (token_map != 0):
        found = tl.load(token_map.to(tl.pointer_type(tl.int32)) + local).to(tl.int64)
        source = tl.where(found > 0, tl.load(entry + _TOKEN_ROWS), source)
        index = tl.where(found > 0, found - 1, local)
    mask = only_if(n < N, owned)
    values = tl.load(as_pointer(source, dtype) + index * N + n, mask, 0.0).to(tl.float32)
    if owned & (rank > 0):
        a, b = tl.load(entry + A), tl.load(entry + B)
        scale = tl.load(entry + SCALE).to(tl.int32).to(tl.float32, bitcast=True)
        ids = tl.load(entry + SCALE) >> 32
        for first in range(0, rank, _RANK_STEP):
            r = first + tl.arange(0, _RANK_STEP)
            column = tl.load(as_pointer(a, dtype) + r * ids + local).to(tl.float32)
            factor = tl.load(as_pointer(b, dtype) + n[:, None] * rank + r[None, :], n[:, None] < N, 0.0)
            values += scale * tl.sum(factor.to(tl.float32) * column[None, :], 1)
        values *= tl.load(as_pointer(gain, tl.float32) + n, only_if(n < N, gain != 0), 1.0)
    tl.store(out_ptr + row * N + n, values * MULTIPLIER, n < N)


def embedding(batch: ForwardBatch, plugin: Embedding, weight: Tensor, out: Tensor) -> None:
    tokens, width = out.shape
    batch.launcher(
        _embedding, (tokens, triton.cdiv(width, 1024)), weight, out, batch.tokens, batch.prev_sampled_token_ids,
        batch.adapter_slots, batch.adapters.entries, MODULE=plugin.module, MODULES=batch.adapters.modules,
        FIRST_ID=plugin.first_id, LAST=plugin.last, MULTIPLIER=plugin.scale, V=len(weight), N=width, BN=1024,
    )  # fmt: skip
