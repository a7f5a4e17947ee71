"""Triton functions that every kernel may call."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tp_plugins import adapter_table

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))  # the interpreter has no assembler
FIELDS = tl.constexpr(adapter_table.FIELDS)
A = tl.constexpr(adapter_table.A)
B = tl.constexpr(adapter_table.B)
GAIN = tl.constexpr(adapter_table.GAIN)
SHIFT = tl.constexpr(adapter_table.SHIFT)
RANK = tl.constexpr(adapter_table.RANK)
SCALE = tl.constexpr(adapter_table.SCALE)
WEIGHT = tl.constexpr(adapter_table.WEIGHT)


@triton.jit
def wait(PDL: tl.constexpr) -> None:
    """Block until the previous kernel has ended. One thread block of every kernel must, or the PDL chain breaks."""
    if PDL:
        gdc_wait()


@triton.jit
def release(PDL: tl.constexpr) -> None:
    """Let the next kernel start, once every thread block of this one has said so or ended."""
    if PDL:
        gdc_launch_dependents()


@triton.jit
def prefetch_bytes(address: tl.tensor, count: tl.tensor, PDL: tl.constexpr) -> None:
    """Prefetch a run of bytes into L2, with one instruction of one thread."""
    if PDL:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; setp.gt.and.s32 p, $2, 0, p;"
            "@p cp.async.bulk.prefetch.L2.global [$1], $2; }",
            "=&r,l,r", [address.to(tl.int64) & -16, count.to(tl.int32) & -16], dtype=tl.int32, is_pure=False, pack=1,
        )  # fmt: skip


@triton.jit
def opaque(values: tl.tensor, PDL: tl.constexpr) -> tl.tensor:
    """The same values, behind an instruction that the compiler cannot move a change of layout across.

    It likes to put that change, and its barrier, right after each load, so that the loads go one at a time.
    """
    if PDL:
        pack: tl.constexpr = 32 // values.dtype.primitive_bitwidth
        values = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], values.dtype, is_pure=False, pack=pack)
    return values


@triton.jit
def after_products(acc: tl.tensor) -> tl.tensor:
    """Waits for the wgmmas into `acc`. A loop must, if it computes their left operand in registers.

    Otherwise ptxas before 13.3 lets the next round overwrite those registers while they are still being read.
    """
    return opaque(acc, not INTERPRETED)


@triton.jit
def only_if(mask: tl.tensor, condition: tl.tensor) -> tl.tensor:
    """mask & condition, for a scalar condition, to which the interpreter's `&` gives the wrong type."""
    return tl.where(condition, mask, False)


@triton.jit
def table_entry(table_ptr: tl.tensor, adapter_slot: tl.tensor, module: tl.tensor, MODULES: tl.constexpr) -> tl.tensor:
    return table_ptr + (adapter_slot * MODULES + module) * FIELDS


@triton.jit
def as_pointer(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(address.to(tl.pointer_type(DTYPE)), 16)


@triton.jit
def weight_or_replacement(weight_ptr: tl.tensor, entry: tl.tensor) -> tl.tensor:
    """The address of a module's weight, or of the copy that the adapter saved in its place."""
    saved = tl.load(entry + WEIGHT)
    return as_pointer(tl.where(saved != 0, saved, weight_ptr.to(tl.int64)), weight_ptr.dtype.element_ty)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Within 3e-7. The interpreter has no libdevice, and the card's own instruction keeps only 11 bits."""
    return 2 * tl.sigmoid(2 * x) - 1
