"""While a GEMM waits for its input, it prefetches its weights into L2.

With PDL its thread blocks start while the small kernels before it still run. They prefetch at a little under the memory
bandwidth: all at once, the weights would delay those kernels' own reads by as much time as they save.
"""

import triton
import triton.language as tl

from tp_plugins import batch
from tp_plugins.primitives import release, wait

BLOCKS = tl.constexpr(batch.FLAGS[0])  # the thread blocks of a grid that prefetch
RUN_BYTES = tl.constexpr(4096)
_FLAG_STRIDE = tl.constexpr(batch.FLAGS[1])
_TOTAL_BYTES = tl.constexpr(24 << 20)  # about half of an H100's L2
_BYTES_PER_CYCLE = tl.constexpr(1400)

# Warp 0 waits and then raises the flag. Warp 1 prefetches a run and pauses, until it sees the flag or runs out.
# $1 is the flag, $2 the first run, $3 the stride, $4 a run's bytes, $5 the runs and $6 the cycles from one to the next.
_LOOP = tl.constexpr("""{
    .reg .pred p, leader; .reg .b32 left, due, value; .reg .b64 at, aligned;
    mov.u32 $0, %tid.x;
    setp.lt.u32 p, $0, 32; @p bra WATCH;
    setp.ge.u32 p, $0, 64; @p bra DONE;
    setp.eq.u32 leader, $0, 32; mov.u64 at, $2; mov.u32 left, $5; mov.u32 due, %clock;
ASK:
    and.b64 aligned, at, -16; @leader cp.async.bulk.prefetch.L2.global [aligned], $4;
    add.u64 at, at, $3; add.u32 due, due, $6; sub.s32 left, left, 1;
    setp.le.s32 p, left, 0; @p bra DONE;
PAUSE:
    ld.relaxed.cta.global.u32 value, [$1]; setp.ne.u32 p, value, 0; @p bra DONE;
    mov.u32 value, %clock; sub.s32 value, value, due; setp.lt.s32 p, value, 0; @p bra PAUSE;
    bra ASK;
WATCH:
    griddepcontrol.wait;
    st.relaxed.cta.global.u32 [$1], 1;
DONE:
    barrier.sync 0;
}""")


@triton.jit
def prefetch_and_wait(
    flags_ptr: tl.tensor, weight_ptr: tl.tensor, rows: tl.tensor, length: tl.tensor, STRIDE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`wait`, then `release`. It prefetches `rows` rows from `weight_ptr` on, `length` bytes each and STRIDE apart."""
    if PDL:
        block = tl.program_id(0) + tl.program_id(1) * tl.num_programs(0)
        blocks = tl.minimum(tl.num_programs(0) * tl.num_programs(1), BLOCKS)
        run = tl.minimum(length, RUN_BYTES) & -16
        if block < blocks and run > 0 and rows > 0:
            flag, runs = flags_ptr + block * _FLAG_STRIDE, tl.minimum(rows, _TOTAL_BYTES // (blocks * run))
            pause = run * blocks // _BYTES_PER_CYCLE
            operands = [flag, weight_ptr.to(tl.int64), tl.full((), STRIDE, tl.int64), run, runs, pause]
            tl.inline_asm_elementwise(_LOOP, "=&r,l,l,l,r,r,r", operands, tl.int32, is_pure=False, pack=1)
            tl.store(flag, 0)
    wait(PDL)
    release(PDL)
