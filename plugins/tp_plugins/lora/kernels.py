"""The shrink, x A^T. The epilogue does the expand."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_plugins.batch import Batch
from tp_plugins.lora import shrink_splits
from tp_plugins.primitives import RANK, SCALE, A, as_pointer, release, table_entry, wait

_FEW_TILES = 8  # up to here, latency decides the time, and bandwidth beyond


@triton.jit(do_not_specialize=["module"])
def _shrink(
    x: tl.tensor, shrunk: tl.tensor, items: tl.tensor, table: tl.tensor, module: tl.int32,
    MODULES: tl.constexpr, SECTIONS: tl.constexpr, MAX_RANK: tl.constexpr, K: tl.constexpr, SPLITS: tl.constexpr,
    SPAN: tl.constexpr, TILE: tl.constexpr, BR: tl.constexpr, BK: tl.constexpr,
    SHADOW: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """x [tokens, K] -> shrunk [tokens, SECTIONS, SPLITS, MAX_RANK], already times the adapter's scale.

    An item is a tile of tokens and BR ranks, so an adapter costs its own rank and each A is read once a tile. In
    the SHADOW of the base product, which has itself waited for x, it runs at once and only one block waits, at its end.
    """
    section, split = tl.program_id(0), tl.program_id(1)
    release(PDL)
    if not SHADOW:
        wait(PDL)
    for item in range(1 + tl.program_id(2), 1 + tl.load(items), tl.num_programs(2)):
        first, count = tl.load(items + item * 4), tl.load(items + item * 4 + 1)
        slot, first_rank = tl.load(items + item * 4 + 2), tl.load(items + item * 4 + 3)
        entry = table_entry(table, slot, module + section, MODULES)
        rank = tl.load(entry + RANK).to(tl.int32)
        a = as_pointer(tl.load(entry + A), x.dtype.element_ty)
        scale = tl.load(entry + SCALE).to(tl.int32).to(tl.float32, bitcast=True)
        if first_rank < rank:
            t, r = tl.arange(0, TILE), first_rank + tl.arange(0, BR)
            rows = (first + t).to(tl.int64)[None, :]
            total = tl.zeros((BR, TILE), tl.float32)
            for done in range(0, SPAN, BK):
                k = split * SPAN + done + tl.arange(0, BK)
                w = tl.load(a + r[:, None] * K + k[None, :], (r[:, None] < rank) & (k[None, :] < K), 0.0)
                v = tl.load(
                    x + rows * K + k[:, None], (t[None, :] < count) & (k[:, None] < K), 0.0, cache_modifier=".cg"
                )
                total = tl.dot(w, v, total, input_precision="ieee")
            out = shrunk + ((rows * SECTIONS + section) * SPLITS + split) * MAX_RANK + r[:, None]
            tl.store(out, total * scale, t[None, :] < count)
    if SHADOW and section + split + tl.program_id(2) == 0:
        wait(PDL)


def pipeline(batch: Batch) -> tuple[int, int]:
    """The bytes of each row in a stage, and the stages. A few blocks can only be fast with much in flight."""
    if batch.general:
        return 128, 4
    return (512, 5) if len(batch.tiles) <= _FEW_TILES and batch.decoding else (256, 4)


def shrink(batch: Batch, x: Tensor, module: int, sections: int, workspace: Tensor, in_shadow: bool) -> Tensor:
    tokens, depth = x.shape
    splits, max_rank = shrink_splits(batch, depth), batch.max_rank
    shrunk = workspace.view(torch.float32)[: tokens * sections * splits * max_rank]
    shrunk = shrunk.view(tokens, sections, splits, max_rank)
    row_bytes, stages = pipeline(batch)
    block = min(row_bytes // x.element_size(), max(16, triton.next_power_of_2(depth)))
    span = triton.cdiv(depth, block * splits) * block
    lanes = min(len(batch.shrinks), max(len(batch.tiles), 8))
    batch.launcher(
        _shrink, (sections, splits, lanes), x, shrunk, batch.shrinks, batch.adapters.entries, module,
        MODULES=batch.adapters.modules, SECTIONS=sections, MAX_RANK=max_rank, K=depth, SPLITS=splits,
        SPAN=span, TILE=batch.tile, BR=batch.rank_block, BK=block, SHADOW=in_shadow,
        num_warps=4 if batch.general else 2, num_stages=stages,
    )  # fmt: skip
    return shrunk
