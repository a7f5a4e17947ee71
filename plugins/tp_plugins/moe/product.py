"""What both paths share: some rows of one expert's weight times some tokens, its adapters' factors, and the tail.

Products are [rows, tokens], so that few tokens waste little of the tensor core. In `gate_up`, a thread block takes the
same columns of both sections, gate and up.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_plugins import moe
from tp_plugins.activation.kernels import activate
from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Tensors
from tp_plugins.errors import ConfigError
from tp_plugins.moe import FusedMoe, Projection
from tp_plugins.moe.tiling import Tile
from tp_plugins.primitives import FIELDS, GAIN, RANK, SCALE, A, B, after_products, as_pointer
from tp_plugins.quantize.kernels import decode_fp8

_MXFP4_GROUP = tl.constexpr(moe.MXFP4_GROUP)
_LOADED_AS = {torch.float8_e4m3fn: torch.int8, torch.uint8: torch.int32}


class ProductConfig(NamedTuple):
    """Compile-time constants."""

    experts: int
    top_k: int
    sections: int  # 2 for gate and up, whose input is a token's; 1 for down, whose input is an assignment's
    width: int  # of a section
    depth: int
    scheme: str  # "dense", "fp8", "fp8_groups" or "mxfp4"
    scales: int  # for each row
    activation: str
    alpha: float
    limit: float
    modules: int  # in one slot of the adapter table
    block_t: int
    block_n: int
    block_k: int
    stages: int

    @classmethod
    def of(
        cls, op: FusedMoe, batch: ForwardBatch, inputs: Tensors, name: Projection, x: Tensor, tokens: int, tile: Tile
    ) -> "ProductConfig":
        (experts, rows, _), scales, depth = inputs[name].shape, inputs.get(f"{name}_scales"), x.shape[1]
        block_k = min(tile.row_bytes // x.element_size(), max(32, triton.next_power_of_2(depth)))
        if scales is None:
            scheme = "dense"
        elif scales.dtype == torch.uint8:
            if x.dtype == torch.float32:
                raise ConfigError("MXFP4 experts need the dtype bfloat16 or float16 on a GPU")
            # Triton 3.6 would count each input of a single step of 64 twice.
            scheme, block_k = "mxfp4", max(block_k, 64 if depth > 64 else 128)
        elif scales.shape[2] == 1:
            scheme = "fp8"
        else:
            scheme, block_k = "fp8_groups", op.scale_group
        sections = 2 if name == "gate_up" else 1
        return cls(
            experts, op.top_k, sections, rows // sections, depth, scheme, 0 if scales is None else scales.shape[2],
            op.activation, op.alpha, op.limit, batch.adapters.modules, tokens, tile.width, block_k, tile.stages,
        )  # fmt: skip

    def blocks(self) -> int:
        """Thread blocks for one tile."""
        return triton.cdiv(self.sections * self.width, self.block_n)


def operands(inputs: Tensors, name: Projection) -> tuple[Tensor | None, ...]:
    """The weight, its scales and its bias."""
    weight = inputs[name].view(_LOADED_AS.get(inputs[name].dtype, inputs[name].dtype))
    return weight, inputs.get(f"{name}_scales"), inputs.get(f"{name}_bias")


class Rows(NamedTuple):
    """A thread block's."""

    section: tl.tensor
    of_section: tl.tensor  # among every expert's rows of that section
    of_weight: tl.tensor


@triton.jit
def weight_rows(expert: tl.tensor, block: tl.tensor, CONFIG: tl.constexpr) -> Rows:
    """Gate and up alternate every 8 rows, which puts both values of a column in one thread's registers."""
    j = tl.arange(0, tl.constexpr(CONFIG.block_n))
    section = j // 8 % CONFIG.sections
    column = block * (CONFIG.block_n // CONFIG.sections) + j // (8 * CONFIG.sections) * 8 + j % 8
    column = tl.minimum(column, CONFIG.width - 1)
    of_weight = (expert * CONFIG.sections + section) * CONFIG.width + column
    return Rows(section, expert * CONFIG.width + column, of_weight.to(tl.int64))


@triton.jit
def load_k(
    row_ptrs: tl.tensor, mask: tl.tensor, first: tl.tensor, BLOCK: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """[rows, BLOCK] from column `first` on. It bypasses L1, for kernels that read their input with no wait."""
    k = first + tl.arange(0, BLOCK)[None, :]
    inside = k < DEPTH if DEPTH % BLOCK else tl.full(k.shape, True, tl.int1)
    if mask is not None:
        inside = inside & mask[:, None]
    return tl.load(row_ptrs[:, None] + k, inside, 0, cache_modifier=".cg")


@triton.jit
def _load_scales(scales_ptr: tl.tensor, rows: Rows, first: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """[rows, groups] for the block of inputs from `first` on."""
    GROUP: tl.constexpr = _MXFP4_GROUP if CONFIG.scheme == "mxfp4" else CONFIG.block_k
    group = tl.minimum(first // GROUP + tl.arange(0, tl.constexpr(CONFIG.block_k) // GROUP), CONFIG.scales - 1)
    return tl.load(scales_ptr + rows.of_weight[:, None] * CONFIG.scales + group[None, :])


@triton.jit
def _decode_mxfp4(words: tl.tensor, PLACE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Codes PLACE and PLACE + 4 of each int32, side by side. Their bits go to a float's sign and lowest exponents."""
    LOW: tl.constexpr = 6 if DTYPE.is_bf16() else 9
    moved = words << (LOW - 4 * PLACE) if LOW >= 4 * PLACE else words >> (4 * PLACE - LOW)
    bits = moved & (0x70007 << LOW) | (words << (12 - 4 * PLACE)) & -0x7FFF8000
    pairs = tl.join(bits.to(tl.int16), (bits >> 16).to(tl.int16)).reshape(words.shape[0], 2 * words.shape[1])
    return pairs.to(DTYPE, bitcast=True) * tl.full((), 2.0**126 if DTYPE.is_bf16() else 2.0**14, DTYPE)


@triton.jit
def _add_mxfp4_product(words: tl.tensor, scales: tl.tensor, x: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """One product for every fourth input, which on Hopper is about twice as fast as `tl.dot_scaled`."""
    ROWS: tl.constexpr = words.shape[0]
    scales = (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True).to(x.dtype)
    scales = tl.broadcast_to(scales[:, :, None], ROWS, scales.shape[1], _MXFP4_GROUP // 4).reshape(
        ROWS, x.shape[0] // 4
    )
    even, odd = x.T.reshape(x.shape[1], x.shape[0] // 4, 2, 2).split()
    quarters = even.split()[0], odd.split()[0], even.split()[1], odd.split()[1]
    for place in tl.static_range(4):
        acc = tl.dot(_decode_mxfp4(words, place, x.dtype) * scales, quarters[place].T, acc)
    return acc


@triton.jit
def multiply(
    weight_ptr: tl.tensor, scales_ptr: tl.tensor, rows: Rows, x_ptrs: tl.tensor, x_mask: tl.tensor, a_ptrs: tl.tensor,
    a_mask: tl.tensor, CONFIG: tl.constexpr, PDL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """W x^T, and A x^T if there are `a_ptrs`. The pointers are those of rows."""
    K: tl.constexpr = CONFIG.depth
    BK: tl.constexpr = CONFIG.block_k
    BT: tl.constexpr = CONFIG.block_t
    PACK: tl.constexpr = 8 if CONFIG.scheme == "mxfp4" else 1
    GROUPS: tl.constexpr = CONFIG.scheme == "mxfp4" or CONFIG.scheme == "fp8_groups"
    weight_ptrs = weight_ptr + rows.of_weight * (K // PACK)
    acc = tl.zeros((rows.section.shape[0], BT), tl.float32)
    shrunk = tl.zeros((1 if a_ptrs is None else a_ptrs.shape[0], BT), tl.float32)
    if GROUPS:
        scales = _load_scales(scales_ptr, rows, 0, CONFIG)
    for step in tl.range(0, (K + BK - 1) // BK, num_stages=tl.constexpr(CONFIG.stages)):
        w = load_k(weight_ptrs, None, step * (BK // PACK), BK // PACK, K // PACK)
        x = tl.trans(load_k(x_ptrs, x_mask, step * BK, BK, K))
        if GROUPS:  # a step ahead, since loads this narrow are not pipelined
            next_scales = _load_scales(scales_ptr, rows, (step + 1) * BK, CONFIG)
        if CONFIG.scheme == "mxfp4":
            acc = after_products(_add_mxfp4_product(w, scales, x, acc))
        elif CONFIG.scheme == "fp8_groups":
            acc += tl.dot(decode_fp8(w, x.dtype, PDL), x, input_precision="ieee") * scales
        elif CONFIG.scheme == "fp8":
            acc = after_products(tl.dot(decode_fp8(w, x.dtype, PDL), x, acc, input_precision="ieee"))
        else:
            acc = tl.dot(w, x, acc, input_precision="ieee")
        if GROUPS:
            scales = next_scales
        if a_ptrs is not None:
            shrunk = tl.dot(load_k(a_ptrs, a_mask, step * BK, BK, K), x, shrunk, input_precision="ieee")
    if CONFIG.scheme == "fp8":
        acc *= tl.load(scales_ptr + rows.of_weight)[:, None]
    return acc, shrunk


@triton.jit
def highest_rank(entry: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    return tl.maximum(tl.load(entry + RANK), tl.load(entry + (CONFIG.sections - 1) * FIELDS + RANK)).to(tl.int32)


@triton.jit
def rows_of_a(
    entry: tl.tensor, expert: tl.tensor, first_rank: tl.tensor, RANKS: tl.constexpr, DTYPE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """RANKS rows of each section's A in turn: their pointers, whether they exist, and their scales."""
    c = tl.arange(0, CONFIG.sections * RANKS)
    own, r = entry + c // RANKS * FIELDS, first_rank + c % RANKS
    rank, scale = tl.load(own + RANK), tl.load(own + SCALE).to(tl.int32).to(tl.float32, bitcast=True)
    return as_pointer(tl.load(own + A), DTYPE) + (expert * rank + r) * CONFIG.depth, r < rank, scale


@triton.jit
def load_b(
    entry: tl.tensor, rows: Rows, first_rank: tl.tensor, RANKS: tl.constexpr, DTYPE: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    """[rows, RANKS of each section in turn], where a row is zero outside its own section."""
    own, c = entry + rows.section * FIELDS, tl.arange(0, CONFIG.sections * RANKS)[None, :]
    rank = tl.multiple_of(tl.load(own + RANK).to(tl.int32), 8)
    row_ptrs = as_pointer(tl.load(own + B), DTYPE) + rows.of_section * rank
    r = first_rank + c % RANKS
    return tl.load(row_ptrs[:, None] + r, (c // RANKS == rows.section[:, None]) & (r < rank[:, None]), 0.0)


@triton.jit
def load_gain(entry: tl.tensor, rows: Rows) -> tl.tensor:
    gains = tl.load(entry + rows.section * FIELDS + GAIN)
    return tl.load(gains.to(tl.pointer_type(tl.float32)) + rows.of_section, gains != 0, 1.0)


@triton.jit
def store_product(
    acc: tl.tensor, bias_ptr: tl.tensor, rows: Rows, block: tl.tensor, out_ptrs: tl.tensor, mask: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    """Add the bias, apply the activation to gate and up, and store in the rows at `out_ptrs`."""
    COLUMNS: tl.constexpr = CONFIG.block_n // CONFIG.sections
    BT: tl.constexpr = CONFIG.block_t
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + rows.of_weight).to(tl.float32)[:, None]
    if CONFIG.sections == 2:
        pairs = tl.permute(tl.reshape(acc, (COLUMNS // 8, 2, 8, BT)), (0, 2, 3, 1))
        gate, up = tl.split(tl.reshape(pairs, (COLUMNS, BT, 2)))
        if CONFIG.activation == "clamped_swiglu":
            gate = tl.minimum(gate, CONFIG.limit)
            result = gate * tl.sigmoid(CONFIG.alpha * gate) * (tl.clamp(up, -CONFIG.limit, CONFIG.limit) + 1)
        else:
            result = activate(gate, tl.constexpr(CONFIG.activation)) * up
    else:
        result = acc
    n = block * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    tl.store(out_ptrs[None, :] + n, result, mask[None, :] & (n < CONFIG.width))
