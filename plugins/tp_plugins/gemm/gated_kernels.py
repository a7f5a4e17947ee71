"""A persistent GEMM whose thread blocks apply an adapter and the activation to their tiles, still in registers."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tp_plugins.activation import ActAndMul
from tp_plugins.activation.kernels import activate
from tp_plugins.adapter_table import USUAL_RANK
from tp_plugins.batch import GEMM_TILE, ForwardBatch
from tp_plugins.contract import Tensors
from tp_plugins.epilogue import Epilogue
from tp_plugins.primitives import FIELDS, GAIN, RANK, B, as_pointer, opaque, release, table_entry, wait

_TILE = tl.constexpr(GEMM_TILE)  # tokens, and columns of gate and of up
_RANKS, _BLOCK_K, _WARPS = tl.constexpr(USUAL_RANK), tl.constexpr(64), tl.constexpr(8)
_GROUP = tl.constexpr(12)  # tiles of tokens that go through all columns together, so that their inputs stay in L2


class _Config(NamedTuple):
    """Compile-time constants."""

    width: int  # of gate, and of up
    depth: int
    activation: str
    dora: bool
    norm_parts: int  # terms of the mean square of a deferred norm, or 0
    modules: int  # in one slot of the adapter table


@triton.jit
def _corner(tile: tl.tensor, row_tiles: tl.tensor, CONFIG: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile's first row and column."""
    GROUP_TILES: tl.constexpr = _GROUP * triton.cdiv(CONFIG.width, _TILE)
    group = tile // GROUP_TILES
    within, size = tile - group * GROUP_TILES, tl.minimum(row_tiles - group * _GROUP, _GROUP)
    return (group * _GROUP + within % size) * _TILE, within // size * _TILE


@triton.jit
def _load_factors(
    entry: tl.tensor, shrunk_ptrs: tl.tensor, column: tl.tensor, DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Of one module: x A^T [tokens, ranks] and B^T [ranks, columns]."""
    rank, r = tl.multiple_of(tl.load(entry + RANK).to(tl.int32), 8), tl.arange(0, _RANKS)
    b_ptrs = as_pointer(tl.load(entry + B), DTYPE) + (column + tl.arange(0, _TILE)[None, :]) * rank + r[:, None]
    return tl.load(shrunk_ptrs[:, None] + r[None, :], r[None, :] < rank, 0.0), tl.load(b_ptrs, r[:, None] < rank, 0.0)


@triton.jit
def _load_gains(entry: tl.tensor, column: tl.tensor) -> tl.tensor:
    """DoRA's, of gate and then of up. That is one for each thread, and so one round of loads."""
    j = tl.arange(0, 2 * _TILE)
    gains = tl.where(j < _TILE, tl.load(entry + GAIN), tl.load(entry + FIELDS + GAIN))
    return tl.load(gains.to(tl.pointer_type(tl.float32)) + column + j % _TILE, gains != 0, 1.0)


@triton.jit
def _expand(y: tl.tensor, shrunk: tl.tensor, b: tl.tensor, PDL: tl.constexpr) -> tl.tensor:
    """The product is batched by warp, which makes it an `mma`. After a second `wgmma`, ptxas serialises the first."""
    ROWS: tl.constexpr = _TILE // _WARPS
    shrunk = opaque(shrunk.to(b.dtype), PDL).reshape(_WARPS, ROWS, _RANKS)
    y = tl.dot(shrunk, tl.broadcast_to(b[None], _WARPS, _RANKS, _TILE), y.reshape(_WARPS, ROWS, _TILE))
    return y.reshape(_TILE, _TILE)


@triton.jit(do_not_specialize=["module", "num_tokens"])
def _gated_gemm(
    x: tl.tensor_descriptor, weight: tl.tensor_descriptor, y: tl.tensor_descriptor, out: tl.tensor_descriptor,
    shrunk_ptr: tl.tensor, x_squares_ptr: tl.tensor, owners_ptr: tl.tensor, table_ptr: tl.tensor, module: tl.int32,
    num_tokens: tl.int32, CONFIG: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """x [tokens, K], weight [2, N, K] and shrunk [tokens, 2, ranks] -> out [tokens, N].

    Every row of a tile gets its owner's adapter. Where others have rows too, it also stores y [tokens, 2 N], from which
    the next kernel makes those rows again.
    """
    wait(PDL)
    release(PDL)
    row_tiles = tl.cdiv(num_tokens, _TILE)
    num_tiles = row_tiles * (CONFIG.width // _TILE)
    finished = tl.program_id(0) - tl.num_programs(0)  # counted apart, so that the next tile's loads can run ahead
    for tile in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), flatten=True):
        row, column = _corner(tile, row_tiles, CONFIG)
        acc = tl.zeros((_TILE, 2 * _TILE), tl.float32)
        for k in range(0, CONFIG.depth, _BLOCK_K):
            acc = tl.dot(x.load([row, k]), weight.load([0, column, k]).reshape(2 * _TILE, _BLOCK_K).T, acc)
        gate, up = acc.reshape(_TILE, 2, _TILE).permute(0, 2, 1).split()

        finished += tl.num_programs(0)
        row, column = _corner(finished, row_tiles, CONFIG)
        rows = tl.minimum(row + tl.arange(0, _TILE), num_tokens - 1)
        if CONFIG.norm_parts > 0:
            part = tl.arange(0, tl.constexpr(triton.next_power_of_2(CONFIG.norm_parts)))[None, :]
            terms = tl.load(x_squares_ptr + rows[:, None] * CONFIG.norm_parts + part, part < CONFIG.norm_parts, 0.0)
        if shrunk_ptr is not None:
            owner, shared = tl.load(owners_ptr + row // _TILE * 2), tl.load(owners_ptr + row // _TILE * 2 + 1)
            entry, shrunk_ptrs = table_entry(table_ptr, owner, module, CONFIG.modules), shrunk_ptr + rows * (2 * _RANKS)
            of_gate = _load_factors(entry, shrunk_ptrs, column, x.dtype)
            of_up = _load_factors(entry + FIELDS, shrunk_ptrs + _RANKS, column, x.dtype)
            if CONFIG.dora:
                gains = _load_gains(entry, column)
            if shared != 0:
                y.store([row, column], gate.to(y.dtype))
                y.store([row, CONFIG.width + column], up.to(y.dtype))
            gate, up = _expand(gate, *of_gate, PDL), _expand(up, *of_up, PDL)
            if CONFIG.dora:
                gate_gain, up_gain = opaque(gains, PDL).reshape(2, _TILE).T.split()
                gate, up = gate * gate_gain[None, :], up * up_gain[None, :]
        if CONFIG.norm_parts > 0:
            inverse_rms = tl.rsqrt(tl.sum(terms, 1))[:, None]
            gate, up = gate * inverse_rms, up * inverse_rms
        out.store([row, column], (activate(gate, tl.constexpr(CONFIG.activation)) * up).to(out.dtype))


def gated_gemm(
    batch: ForwardBatch, then: Epilogue | ActAndMul, inputs: Tensors, shrunk: Tensor | None, out: Tensor
) -> None:
    x, x_squares, (tokens, width) = inputs["x"], inputs.get("x_squares"), out.shape
    tail, module, dora = (then.tail, then.module, then.dora) if isinstance(then, Epilogue) else (then, 0, False)
    assert isinstance(tail, ActAndMul)
    norm_parts = 0 if x_squares is None else x_squares.shape[1]
    config = _Config(width, x.shape[1], tail.activation, dora, norm_parts, batch.adapters.modules)
    tile, block_k, describe = GEMM_TILE, _BLOCK_K.value, TensorDescriptor.from_tensor
    batch.launcher(
        _gated_gemm, (min(batch.launcher.multiprocessors, triton.cdiv(tokens, tile) * (width // tile)),),
        describe(x, [tile, block_k]), describe(inputs["weight"].view(2, width, -1), [2, tile, block_k]),
        describe(inputs["y"], [tile, tile]), describe(out, [tile, tile]), shrunk, x_squares, batch.owners,
        batch.adapters.entries, module, tokens, CONFIG=config, num_warps=_WARPS.value, num_stages=3,
    )  # fmt: skip
