"""A persistent GEMM whose thread blocks apply the adapters and the activation to their tiles, still in registers."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tp_plugins.activation import ActAndMul
from tp_plugins.activation.kernels import activate
from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Tensors
from tp_plugins.epilogue import Epilogue
from tp_plugins.lora.kernels import shrink
from tp_plugins.primitives import (
    FIELDS,
    GAIN,
    NO_SLOT,
    RANK,
    B,
    as_pointer,
    next_slot,
    opaque,
    prefetch_bytes,
    release,
    table_entry,
    wait,
)

_TILE = tl.constexpr(128)  # tokens, and columns of gate and of up
_BLOCK_K = tl.constexpr(64)
_WARPS = tl.constexpr(8)
KNOBS = dict(group=12, flat=True, ahead=False, stages=3)


class GatedConfig(NamedTuple):
    """Compile-time constants."""

    width: int  # of gate, and of up
    depth: int
    activation: str
    ranks: int  # 0 without adapters
    dora: bool
    norm_parts: int  # terms of the mean square of a deferred norm, or 0
    modules: int  # in one slot of the adapter table
    group: int
    flat: bool
    ahead: bool
    stages: int


@triton.jit
def _corner(tile: tl.tensor, row_tiles: tl.tensor, CONFIG: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile's first row and column. A group of rows goes through all columns, so that its inputs stay in L2."""
    GROUP_TILES: tl.constexpr = CONFIG.group * triton.cdiv(CONFIG.width, _TILE)
    first = tile // GROUP_TILES * CONFIG.group
    size = tl.minimum(row_tiles - first, CONFIG.group)
    return (first + tile % GROUP_TILES % size) * _TILE, tile % GROUP_TILES // size * _TILE


@triton.jit
def _load_factors(
    entry: tl.tensor, shrunk_ptrs: tl.tensor, own: tl.tensor, column: tl.tensor, DTYPE: tl.constexpr,
    CONFIG: tl.constexpr, PDL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Of one module: x A^T [tokens, ranks], which is zero for other adapters' tokens, and B^T [ranks, columns]."""
    rank, r = tl.multiple_of(tl.load(entry + RANK).to(tl.int32), 8), tl.arange(0, tl.constexpr(CONFIG.ranks))
    n, b_ptr = column + tl.arange(0, _TILE)[None, :], as_pointer(tl.load(entry + B), DTYPE)
    b = tl.load(b_ptr + n * rank + r[:, None], (n < CONFIG.width) & (r[:, None] < rank), 0.0)
    if CONFIG.ahead:
        later = column + tl.num_programs(0) // CONFIG.group * _TILE
        count = tl.minimum(CONFIG.width - later, _TILE)
        gains = tl.load(entry + GAIN)
        prefetch_bytes(b_ptr + later * rank, count * rank * 2, PDL)
        prefetch_bytes(gains + later * 4, tl.where(gains != 0, count * 4, 0), PDL)
    return tl.load(shrunk_ptrs[:, None] + r[None, :], own[:, None] & (r[None, :] < rank), 0.0), b


@triton.jit
def _load_gains(entry: tl.tensor, column: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """DoRA's, of gate and then of up. That is one for each thread, and so one round of loads."""
    j = tl.arange(0, 2 * _TILE)
    n, gains = column + j % _TILE, tl.where(j < _TILE, tl.load(entry + GAIN), tl.load(entry + FIELDS + GAIN))
    return tl.load(gains.to(tl.pointer_type(tl.float32)) + n, (n < CONFIG.width) & (gains != 0), 1.0)


@triton.jit
def _expand(y: tl.tensor, shrunk: tl.tensor, b: tl.tensor, PDL: tl.constexpr) -> tl.tensor:
    """The product is batched by warp, which makes it an `mma`. After a second `wgmma`, ptxas serialises the first."""
    ROWS: tl.constexpr = _TILE // _WARPS
    shrunk = opaque(shrunk.to(b.dtype), PDL).reshape(_WARPS, ROWS, b.shape[0])
    y = tl.dot(shrunk, tl.broadcast_to(b[None], _WARPS, b.shape[0], _TILE), y.reshape(_WARPS, ROWS, _TILE))
    return y.reshape(_TILE, _TILE)


@triton.jit(do_not_specialize=["num_tokens", "module"])
def _gated_gemm(
    x: tl.tensor_descriptor, weight: tl.tensor_descriptor, out: tl.tensor_descriptor, shrunk_ptr: tl.tensor,
    x_squares_ptr: tl.tensor, adapter_slots_ptr: tl.tensor, table_ptr: tl.tensor, module: tl.int32,
    num_tokens: tl.int32, CONFIG: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """x [tokens, K], weight [2, N, K] and shrunk [tokens, 2, ranks] -> out [tokens, N]."""
    wait(PDL)
    release(PDL)
    row_tiles = tl.cdiv(num_tokens, _TILE)
    num_tiles = row_tiles * triton.cdiv(CONFIG.width, _TILE)
    finished = tl.program_id(0) - tl.num_programs(0)  # counted apart, so that the next tile's loads can run ahead
    for tile in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), flatten=tl.constexpr(CONFIG.flat)):
        row, column = _corner(tile, row_tiles, CONFIG)
        acc = tl.zeros((_TILE, 2 * _TILE), tl.float32)
        for k in range(0, CONFIG.depth, _BLOCK_K):
            acc = tl.dot(x.load([row, k]), weight.load([0, column, k]).reshape(2 * _TILE, _BLOCK_K).T, acc)
        gate, up = acc.reshape(_TILE, 2, _TILE).permute(0, 2, 1).split()

        finished += tl.num_programs(0)
        row, column = _corner(finished, row_tiles, CONFIG)
        rows = tl.minimum(row + tl.arange(0, _TILE), num_tokens - 1)
        if CONFIG.ranks > 0:
            adapter_slots = tl.load(adapter_slots_ptr + rows)
        if CONFIG.norm_parts > 0:
            part = tl.arange(0, tl.constexpr(triton.next_power_of_2(CONFIG.norm_parts)))[None, :]
            terms = tl.load(x_squares_ptr + rows[:, None] * CONFIG.norm_parts + part, part < CONFIG.norm_parts, 0.0)
            inverse_rms = tl.rsqrt(tl.sum(terms, 1))
        if CONFIG.ranks > 0:
            adapter_slot = next_slot(adapter_slots, 0)
            while adapter_slot < NO_SLOT:
                entry, own = table_entry(table_ptr, adapter_slot, module, CONFIG.modules), adapter_slots == adapter_slot
                shrunk_ptrs = shrunk_ptr + rows * (2 * CONFIG.ranks)
                of_gate = _load_factors(entry, shrunk_ptrs, own, column, x.dtype, CONFIG, PDL)
                of_up = _load_factors(entry + FIELDS, shrunk_ptrs + CONFIG.ranks, own, column, x.dtype, CONFIG, PDL)
                if CONFIG.dora:
                    gains = _load_gains(entry, column, CONFIG)
                gate, up = _expand(gate, *of_gate, PDL), _expand(up, *of_up, PDL)
                if CONFIG.dora:
                    gate_gain, up_gain = opaque(gains, PDL).reshape(2, _TILE).T.split()
                    gate = tl.where(own[:, None], gate * gate_gain[None, :], gate)
                    up = tl.where(own[:, None], up * up_gain[None, :], up)
                adapter_slot = next_slot(adapter_slots, adapter_slot)
        if CONFIG.norm_parts > 0:
            gate, up = gate * inverse_rms[:, None], up * inverse_rms[:, None]
        out.store([row, column], (activate(gate, tl.constexpr(CONFIG.activation)) * up).to(out.dtype))


def gated_gemm(
    batch: ForwardBatch, then: Epilogue | ActAndMul, inputs: Tensors, out: Tensor, workspace: Tensor
) -> None:
    x, x_squares, (tokens, width) = inputs["x"], inputs.get("x_squares"), out.shape
    if isinstance(then, Epilogue):
        tail, module, ranks, dora = then.tail, then.module, batch.rank_limit, then.dora
        shrunk = shrink(batch, x, module, 2, workspace, overlap_gemm=False)
    else:
        tail, module, ranks, dora, shrunk = then, 0, 0, False, None
    assert isinstance(tail, ActAndMul)
    norm_parts = 0 if x_squares is None else x_squares.shape[1]
    config = GatedConfig(width, x.shape[1], tail.activation, ranks, dora, norm_parts, batch.adapters.modules, **KNOBS)
    tile, block_k = _TILE.value, _BLOCK_K.value
    blocks = min(batch.launcher.multiprocessors, triton.cdiv(tokens, tile) * triton.cdiv(width, tile))
    batch.launcher(
        _gated_gemm, (blocks,), TensorDescriptor.from_tensor(x, [tile, block_k]),
        TensorDescriptor.from_tensor(inputs["weight"].view(2, width, -1), [2, tile, block_k]),
        TensorDescriptor.from_tensor(out, [tile, tile]), shrunk, x_squares, batch.adapter_slots,
        batch.adapters.entries, module, tokens, CONFIG=config, num_warps=_WARPS.value, num_stages=config.stages,
    )  # fmt: skip
