"""The stages that every epilogue kernel shares: sum the partials, expand, DoRA gain, shift and bias.

A block takes one tile of tokens (all with one adapter) and sweeps two runs of columns, a chunk at a time, because the
tails need pairs: gate and up, or the halves of a head. Chunks are [columns, tokens], so that few tokens waste little
of the tensor core.
"""

import triton
import triton.language as tl

from tp_plugins.primitives import GAIN, RANK, SHIFT, B, as_pointer, only_if, opaque, release, table_entry, wait


@triton.jit
def load_tile(tiles: tl.tensor, HOW: tl.constexpr, PDL: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The rows of this block's tile, which of them exist, their slot and their number."""
    release(PDL)
    tile = tiles + tl.program_id(1) * 4
    first, count, adapter_slot = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    t = tl.arange(0, tl.constexpr(HOW.tile))
    return (first + t).to(tl.int64), t < count, adapter_slot, count


@triton.jit
def _look_up(table: tl.tensor, adapter_slot: tl.tensor, module: tl.tensor, HOW: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Rank, B, gain and shift. Without LoRA and DoRA, `module` means nothing and may lie outside the table."""
    entry, lora = table_entry(table, adapter_slot, module, HOW.modules), HOW.shrink_splits > 0
    rank = tl.multiple_of(tl.load(entry + RANK, lora, 0).to(tl.int32), 8)
    return rank, tl.load(entry + B, lora, 0), tl.load(entry + GAIN, HOW.dora, 0), tl.load(entry + SHIFT, HOW.dora, 0)


@triton.jit
def _load_shrunk(
    shrunk: tl.tensor, tile: tl.tuple, section: tl.tensor, rank: tl.tensor, first_rank: tl.tensor, HOW: tl.constexpr
) -> tl.tensor:
    """[a block of ranks, tokens], summed over its splits."""
    rows, live = tile
    r = first_rank + tl.arange(0, tl.constexpr(HOW.rank_block))[:, None]
    at = shrunk + (rows[None, :] * HOW.sections + section) * (HOW.shrink_splits * HOW.max_rank) + r
    total = tl.load(at, live[None, :] & (r < rank), 0.0)
    for split in tl.static_range(1, tl.constexpr(HOW.shrink_splits)):
        total += tl.load(at + split * HOW.max_rank, live[None, :] & (r < rank), 0.0)
    return total


@triton.jit
def _load_b(
    adapter: tl.tuple, first_rank: tl.tensor, n: tl.tensor, inside: tl.tensor, DTYPE: tl.constexpr, HOW: tl.constexpr
) -> tl.tensor:
    """[columns, a block of ranks]"""
    rank, r = adapter[0], first_rank + tl.arange(0, tl.constexpr(HOW.rank_block))[None, :]
    return tl.load(as_pointer(adapter[1], DTYPE) + n[:, None] * rank + r, inside[:, None] & (r < rank), 0.0)


@triton.jit
def _load_factors(
    adapter: tl.tuple, n: tl.tensor, inside: tl.tensor, DTYPE: tl.constexpr, HOW: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """B's first block of ranks, the gains and the shifts."""
    _, _, gains, shifts = adapter
    gain = tl.load(as_pointer(gains, tl.float32) + n, only_if(inside, gains != 0), 0.0)
    shift = tl.load(as_pointer(shifts, tl.float32) + n, only_if(inside, shifts != 0), 0.0)
    return _load_b(adapter, 0, n, inside, DTYPE, HOW), tl.where(gains != 0, gain, 1.0), shift


@triton.jit
def _load_gemm_output(y: tl.tensor, tile: tl.tuple, n: tl.tensor, inside: tl.tensor, HOW: tl.constexpr) -> tl.tensor:
    """Columns `n` of y, summed over its splits."""
    rows, live = tile
    at, exists = y + rows[None, :] * (HOW.splits * HOW.width) + n[:, None], inside[:, None] & live[None, :]
    total = tl.load(at, exists, 0.0)
    for split in tl.static_range(1, tl.constexpr(HOW.splits)):
        total = total.to(tl.float32) + tl.load(at + split * HOW.width, exists, 0.0)
    return total


@triton.jit
def _adapt(
    loaded: tl.tuple, inputs: tl.tuple, tile: tl.tuple, run: tl.tuple, adapter: tl.tuple, n: tl.tensor,
    inside: tl.tensor, HOW: tl.constexpr, MORE: tl.constexpr, PDL: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """A side for the tail. With MORE, the adapter may have ranks beyond the block that is `loaded`."""
    gemm, u, factors = loaded
    _, shrunk, bias = inputs
    dtype: tl.constexpr = bias.dtype.element_ty
    total = gemm.to(tl.float32)
    if HOW.shrink_splits > 0:
        total = tl.dot(factors[0], u.to(dtype), total, input_precision="ieee")
        if MORE:
            for first_rank in range(HOW.rank_block, adapter[0], HOW.rank_block):
                b = _load_b(adapter, first_rank, n, inside, dtype, HOW)
                v = opaque(_load_shrunk(shrunk, tile, run[0], adapter[0], first_rank, HOW), PDL)
                total = tl.dot(b, v.to(dtype), total, input_precision="ieee")
    if HOW.dora:
        total *= factors[1][:, None]
        if HOW.general:
            total += factors[2][:, None]
    if HOW.bias:
        total += tl.load(bias + run[1] + n, inside, 0.0).to(tl.float32)[:, None]
    return total, n, inside[:, None] & tile[1][None, :]


@triton.jit
def _sweep(
    inputs: tl.tuple, tile: tl.tuple, runs: tl.tuple, adapters: tl.tuple, chunks: tl.tensor, end: tl.tensor,
    STEP: tl.constexpr, USED: tl.constexpr, TAIL: tl.constexpr, tail: tl.tuple,
    HOW: tl.constexpr, MORE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Many chunks, in a loop that the compiler can pipeline unless MORE puts another inside it."""
    dtype: tl.constexpr = inputs[2].dtype.element_ty
    wait(PDL)
    u0 = _load_shrunk(inputs[1], tile, runs[0][0], adapters[0][0], 0, HOW).to(dtype)
    u1 = _load_shrunk(inputs[1], tile, runs[1][0], adapters[1][0], 0, HOW).to(dtype)
    c = tl.arange(0, tl.constexpr(HOW.columns))
    for chunk in tl.range(0, chunks, num_stages=1 if MORE else 2):
        n0, n1 = runs[0][2] + chunk * STEP + c, runs[1][2] + chunk * STEP + c
        inside0, inside1 = (c < USED) & (n0 < end), (c < USED) & (n1 < end)
        y0 = _load_gemm_output(inputs[0], tile, runs[0][1] + n0, inside0, HOW)
        loaded0 = y0, u0, _load_factors(adapters[0], n0, inside0, dtype, HOW)
        left = _adapt(loaded0, inputs, tile, runs[0], adapters[0], n0, inside0, HOW, MORE, PDL)
        y1 = _load_gemm_output(inputs[0], tile, runs[1][1] + n1, inside1, HOW)
        loaded1 = y1, u1, _load_factors(adapters[1], n1, inside1, dtype, HOW)
        right = _adapt(loaded1, inputs, tile, runs[1], adapters[1], n1, inside1, HOW, MORE, PDL)
        TAIL(tail, chunk, left, right)


@triton.jit
def _finish_one(
    inputs: tl.tuple, tile: tl.tuple, runs: tl.tuple, adapters: tl.tuple, end: tl.tensor, USED: tl.constexpr,
    TAIL: tl.constexpr, tail: tl.tuple, HOW: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One chunk. The adapter is in registers before the GEMM exists, and one round of loads brings the rest."""
    dtype: tl.constexpr = inputs[2].dtype.element_ty
    c = tl.arange(0, tl.constexpr(HOW.columns))
    n0, n1 = runs[0][2] + c, runs[1][2] + c
    inside0, inside1 = (c < USED) & (n0 < end), (c < USED) & (n1 < end)
    factors0 = _load_factors(adapters[0], n0, inside0, dtype, HOW)
    factors1 = _load_factors(adapters[1], n1, inside1, dtype, HOW)
    wait(PDL)
    u0 = _load_shrunk(inputs[1], tile, runs[0][0], adapters[0][0], 0, HOW)
    u1 = _load_shrunk(inputs[1], tile, runs[1][0], adapters[1][0], 0, HOW)
    y0 = _load_gemm_output(inputs[0], tile, runs[0][1] + n0, inside0, HOW)
    y1 = _load_gemm_output(inputs[0], tile, runs[1][1] + n1, inside1, HOW)
    loaded0, loaded1 = (opaque(y0, PDL), opaque(u0, PDL), factors0), (opaque(y1, PDL), opaque(u1, PDL), factors1)
    left = _adapt(loaded0, inputs, tile, runs[0], adapters[0], n0, inside0, HOW, HOW.general, PDL)
    right = _adapt(loaded1, inputs, tile, runs[1], adapters[1], n1, inside1, HOW, HOW.general, PDL)
    TAIL(tail, 0, left, right)


@triton.jit
def finish(
    inputs: tl.tuple, table: tl.tensor, module: tl.tensor, adapter_slot: tl.tensor, tile: tl.tuple, runs: tl.tuple,
    chunks: tl.tensor, end: tl.tensor, STEP: tl.constexpr, USED: tl.constexpr, TAIL: tl.constexpr, tail: tl.tuple,
    HOW: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Call TAIL(tail, chunk, left, right) for each chunk; a side is (values, columns within the section, mask).

    `inputs` is (y, shrunk, bias) and `tile` is (rows, which exist). A run is (section, the section's first column in y,
    the run's first column within the section). Its chunks lie STEP apart, have USED columns and stop at `end`.
    """
    adapters = (
        _look_up(table, adapter_slot, module + runs[0][0], HOW),
        _look_up(table, adapter_slot, module + runs[1][0], HOW),
    )
    if HOW.one_chunk:
        _finish_one(inputs, tile, runs, adapters, end, USED, TAIL, tail, HOW, PDL)
    elif HOW.general and tl.maximum(adapters[0][0], adapters[1][0]) > HOW.rank_block:
        _sweep(inputs, tile, runs, adapters, chunks, end, STEP, USED, TAIL, tail, HOW, True, PDL)
    else:
        _sweep(inputs, tile, runs, adapters, chunks, end, STEP, USED, TAIL, tail, HOW, False, PDL)
