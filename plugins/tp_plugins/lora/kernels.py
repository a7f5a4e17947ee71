"""The LoRA shrink, x A^T. The epilogue does the expand."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import TensorSpec
from tp_plugins.lora import shrink_splits
from tp_plugins.primitives import RANK, SCALE, A, as_pointer, release, table_entry, wait

_FEW_TILES, _FEW_PREFILL_TOKENS = 8, 4096  # up to here, latency decides the time, and bandwidth beyond
_PIECE_BYTES = 4 << 10  # of A, in the registers of one warp
_PIECE_SPAN = 2048  # long, so that the epilogue has few splits to sum


@triton.jit
def _load_a(entry: tl.tensor, x_ptr: tl.tensor) -> tuple[tl.tensor, ...]:
    """The rank, the pointer to A and the scale."""
    scale = tl.load(entry + SCALE).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.load(entry + RANK).to(tl.int32), as_pointer(tl.load(entry + A), x_ptr.dtype.element_ty), scale


@triton.jit(do_not_specialize=["module"])
def _shrink(
    x_ptr: tl.tensor, shrunk_ptr: tl.tensor, items_ptr: tl.tensor, table_ptr: tl.tensor, module: tl.int32,
    MODULES: tl.constexpr, SECTIONS: tl.constexpr, MAX_RANK: tl.constexpr, K: tl.constexpr, SPLITS: tl.constexpr,
    SPAN: tl.constexpr, TILE: tl.constexpr, BR: tl.constexpr, BK: tl.constexpr,
    OVERLAP_GEMM: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """x [tokens, K] -> shrunk [tokens, SECTIONS, SPLITS, MAX_RANK], already times the adapter's scale.

    A work item is a tile of tokens and BR ranks, so an adapter costs its own rank and each A is read once a tile. With
    OVERLAP_GEMM it runs beside the base GEMM, which has itself waited for x: only one thread block waits, at its end.
    """
    section, split = tl.program_id(0), tl.program_id(1)
    release(PDL)
    if not OVERLAP_GEMM:
        wait(PDL)
    for item in range(1 + tl.program_id(2), 1 + tl.load(items_ptr), tl.num_programs(2)):
        first, count = tl.load(items_ptr + item * 4), tl.load(items_ptr + item * 4 + 1)
        adapter_slot, first_rank = tl.load(items_ptr + item * 4 + 2), tl.load(items_ptr + item * 4 + 3)
        rank, a, scale = _load_a(table_entry(table_ptr, adapter_slot, module + section, MODULES), x_ptr)
        if first_rank < rank:
            t, r = tl.arange(0, TILE), first_rank + tl.arange(0, BR)
            rows = (first + t).to(tl.int64)[None, :]
            total = tl.zeros((BR, TILE), tl.float32)
            for done in range(0, SPAN, BK):
                k = split * SPAN + done + tl.arange(0, BK)
                w = tl.load(a + r[:, None] * K + k[None, :], (r[:, None] < rank) & (k[None, :] < K), 0.0)
                v = tl.load(
                    x_ptr + rows * K + k[:, None], (t[None, :] < count) & (k[:, None] < K), 0.0, cache_modifier=".cg"
                )
                total = tl.dot(w, v, total, input_precision="ieee")
            out = shrunk_ptr + ((rows * SECTIONS + section) * SPLITS + split) * MAX_RANK + r[:, None]
            tl.store(out, total * scale, t[None, :] < count)
    if OVERLAP_GEMM and section + split + tl.program_id(2) == 0:
        wait(PDL)


def pipeline(batch: ForwardBatch) -> tuple[int, int, int]:
    """A row's bytes in a pipeline stage, the stages and the warps. Few thread blocks need many loads in flight."""
    if batch.rank_block > 32:
        return 128, 4, 4
    if len(batch.tiles) <= _FEW_TILES if batch.decoding else len(batch.tokens) <= _FEW_PREFILL_TOKENS:
        stages = 5 if batch.rank_block <= 16 else 4  # the GEMM's thread block needs shared memory too
        return 512, stages, 2 if batch.decoding else 4
    return 256, 4, 2


def shrink(batch: ForwardBatch, x: Tensor, module: int, sections: int, workspace: Tensor, overlap_gemm: bool) -> Tensor:
    (tokens, depth), max_rank = x.shape, batch.max_rank
    splits = shrink_splits(batch, depth)
    shrunk = TensorSpec((tokens, sections, splits, max_rank), torch.float32).inside(workspace)
    row_bytes, stages, warps = pipeline(batch)
    block = min(row_bytes // x.element_size(), max(16, triton.next_power_of_2(depth)))
    span = triton.cdiv(depth, block * splits) * block
    lanes = min(len(batch.shrinks), max(len(batch.tiles), max_rank // batch.rank_block))
    batch.launcher.beside_gemm()(
        _shrink, (sections, splits, lanes), x, shrunk, batch.shrinks, batch.adapters.entries, module,
        MODULES=batch.adapters.modules, SECTIONS=sections, MAX_RANK=max_rank, K=depth, SPLITS=splits,
        SPAN=span, TILE=batch.shrink_tile, BR=batch.rank_block, BK=block, OVERLAP_GEMM=overlap_gemm,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return shrunk


class FusedShrinkConfig(NamedTuple):
    """The constants of a shrink that runs in a GEMM's kernel. A thread block takes a piece of A, `ranks` by `span`."""

    modules: int
    sections: int
    depth: int
    splits: int
    span: int
    ranks: int
    max_rank: int


class FusedShrink(NamedTuple):
    shrunk: Tensor
    blocks: int
    arguments: tuple[Any, ...]  # for `shrink_piece`


def fused_shrink(
    batch: ForwardBatch, x: Tensor, module: int, sections: int, workspace: Tensor, warps: int = 2
) -> FusedShrink:
    """For a few tokens of a batch with ranks up to 32."""
    (tokens, depth), max_rank = x.shape, batch.max_rank
    splits = min(shrink_splits(batch, depth), triton.cdiv(depth, _PIECE_SPAN))
    shrunk = TensorSpec((tokens, sections, splits, max_rank), torch.float32).inside(workspace)
    span = triton.next_power_of_2(triton.cdiv(depth, splits))
    ranks = max(1, min(max_rank, warps * _PIECE_BYTES // (span * x.element_size())))
    config = FusedShrinkConfig(batch.adapters.modules, sections, depth, splits, span, ranks, max_rank)
    return FusedShrink(
        shrunk, shrunk.numel() // ranks, (x, shrunk, batch.adapter_slots, batch.adapters.entries, module, config)
    )


@triton.jit
def shrink_piece(
    index: tl.tensor, x_ptr: tl.tensor, shrunk_ptr: tl.tensor, adapter_slots_ptr: tl.tensor, table_ptr: tl.tensor,
    module: tl.tensor, CONFIG: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The values of `shrunk` from `index * CONFIG.ranks` on. They are one token's, so they need no tensor core."""
    first, each = index * CONFIG.ranks, tl.arange(0, tl.constexpr(CONFIG.ranks))
    vector = first // CONFIG.max_rank
    row, section = vector // (CONFIG.splits * CONFIG.sections), vector // CONFIG.splits % CONFIG.sections
    r = first % CONFIG.max_rank + each
    k = vector % CONFIG.splits * CONFIG.span + tl.arange(0, tl.constexpr(CONFIG.span))
    entry = table_entry(table_ptr, tl.load(adapter_slots_ptr + row), module + section, CONFIG.modules)
    rank, a, scale = _load_a(entry, x_ptr)
    w = tl.load(a + r[:, None] * CONFIG.depth + k[None, :], (r[:, None] < rank) & (k[None, :] < CONFIG.depth), 0.0)
    wait(PDL)
    release(PDL)
    v = tl.load(x_ptr + row * CONFIG.depth + k[None, :], k[None, :] < CONFIG.depth, 0.0)
    tl.store(shrunk_ptr + first + each, tl.sum(w.to(tl.float32) * v.to(tl.float32), 1) * scale)
