"""A thread block sums one row, and waits only for the same row's blocks on the other ranks.

It writes to its peers and reads only its own memory. One exchange of flags is enough: a rank can reach the next but one
all-reduce, which reuses these slots, only after every peer has begun the next, and so has finished reading them.
"""

import triton
import triton.language as tl
from torch import Tensor

from tp_plugins import all_reduce as definition
from tp_plugins.launcher import Launcher
from tp_plugins.primitives import INTERPRETED, as_pointer, release, wait

_LINE = tl.constexpr(definition.LINE)
_FAILURE = tl.constexpr(definition.FAILURE)
_TIMEOUT = tl.constexpr(definition.TIMEOUT)

# Thread t raises this rank's flag on rank t, then waits for rank t's flag here. It uses no atomics, which PCIe lacks.
# $1 is the buffers' addresses, $2 the offset of this rank's flag, $3 this rank's buffer, $4 the row's flags in it,
# $5 the count to wait for and $6 the number of ranks.
_EXCHANGE = tl.constexpr(f"""{{
    .reg .pred p; .reg .b32 left; .reg .b64 lane, at, value, now, deadline, buffer;
    mov.u32 $0, %tid.x;
    setp.ge.u32 p, $0, $6; @p bra DONE;
    mul.wide.u32 lane, $0, 8;
    add.u64 at, $1, lane; ld.global.u64 buffer, [at]; ld.global.u64 deadline, [$3+{8 * definition.TIMEOUT}];
    add.u64 at, buffer, $2; st.release.sys.global.u64 [at], $5;
    add.u64 at, $4, lane; mov.u64 now, %globaltimer; add.u64 deadline, deadline, now;
POLL:
    ld.acquire.sys.global.u64 value, [at]; setp.ge.u64 p, value, $5; @p bra DONE;
    ld.relaxed.sys.global.u64 value, [$3+{8 * definition.FAILURE}]; setp.ne.u64 p, value, 0; @p bra DONE;
    mov.u64 now, %globaltimer; setp.lt.u64 p, now, deadline; @p bra POLL;
    cvt.u64.u32 value, $0; add.u64 value, value, 1; mov.u64 at, $1; mov.u32 left, $6;
FAIL:
    ld.global.u64 buffer, [at]; st.relaxed.sys.global.u64 [buffer+{8 * definition.FAILURE}], value;
    add.u64 at, at, 8; sub.s32 left, left, 1; setp.gt.s32 p, left, 0; @p bra FAIL;
    fence.acq_rel.sys;
DONE:
    bar.warp.sync 0xffffffff;
}}""")


@triton.jit
def _exchange_in_interpreter(
    own_ptr: tl.tensor, addresses_ptr: tl.tensor, flags: tl.tensor, rank: tl.tensor, count: tl.tensor,
    RANKS: tl.constexpr,
) -> None:  # fmt: skip
    """What `_EXCHANGE` does. The interpreter has no assembly and no clock, so a poll counts as a millisecond."""
    for peer in tl.static_range(RANKS):
        tl.store(as_pointer(tl.load(addresses_ptr + peer), tl.int64) + flags + rank, count)
    for peer in tl.static_range(RANKS):
        left = tl.load(own_ptr + _TIMEOUT)
        while tl.load(own_ptr + flags + peer) < count and tl.load(own_ptr + _FAILURE) == 0:
            left -= 1_000_000
            if left < 0:
                for other in tl.static_range(RANKS):
                    tl.store(as_pointer(tl.load(addresses_ptr + other), tl.int64) + _FAILURE, 1 + peer)


@triton.jit
def sum_over_ranks(
    term: tl.tensor, row: tl.tensor, n: tl.tensor, mask: tl.tensor, own_ptr: tl.tensor, addresses_ptr: tl.tensor,
    rank: tl.tensor, LAYOUT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Columns `n` of a row, summed in float32 in the ranks' order and rounded once. Call it after `wait`."""
    RANKS: tl.constexpr = LAYOUT.ranks
    SIZE: tl.constexpr = term.dtype.primitive_bitwidth // 8
    SLOT: tl.constexpr = LAYOUT.slot_bytes // SIZE
    flags = (1 + row) * (_LINE // 8)
    count = tl.load(own_ptr + flags + rank, volatile=True) + 1
    slots = (1 + LAYOUT.rows) * (_LINE // SIZE) + ((count & 1) * LAYOUT.rows + row) * (RANKS * SLOT)
    for step in tl.static_range(RANKS):
        buffer = tl.load(addresses_ptr + (rank + 1 + step) % RANKS)  # so that no rank is written by all at once
        tl.store(as_pointer(buffer, term.dtype) + slots + rank * SLOT + n, term, mask)
    tl.debug_barrier()
    own = own_ptr.to(tl.int64)
    if INTERPRETED:
        _exchange_in_interpreter(own_ptr, addresses_ptr, flags, rank, count, RANKS)
    else:
        ranks = tl.full((), RANKS, tl.int32)
        operands = [addresses_ptr.to(tl.int64), 8 * (flags + rank), own, own + 8 * flags, count, ranks]
        tl.inline_asm_elementwise(_EXCHANGE, "=&r,l,l,l,l,l,r", operands, tl.int32, is_pure=False, pack=1)
    tl.debug_barrier()
    term_ptrs = own_ptr.to(tl.pointer_type(term.dtype)) + slots + n
    total = tl.load(term_ptrs, mask, 0.0, cache_modifier=".cg").to(tl.float32)
    for peer in tl.static_range(1, RANKS):
        total += tl.load(term_ptrs + peer * SLOT, mask, 0.0, cache_modifier=".cg").to(tl.float32)
    return total.to(term.dtype)


def peer_args(peers: definition.PeerBuffers) -> tuple[object, ...]:
    """own, addresses, rank and LAYOUT, for `sum_over_ranks`."""
    return peers.own, peers.addresses, peers.rank, peers.layout


@triton.jit(do_not_specialize=["rank"])
def _all_reduce(
    x_ptr: tl.tensor, own_ptr: tl.tensor, addresses_ptr: tl.tensor, rank: tl.int32, LAYOUT: tl.constexpr,
    N: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """x [tokens, N] in place, one thread block a row."""
    release(PDL)
    row, n = tl.program_id(0).to(tl.int64), tl.arange(0, BN)
    wait(PDL)
    term = tl.load(x_ptr + row * N + n, n < N, 0.0)
    tl.store(x_ptr + row * N + n, sum_over_ranks(term, row, n, n < N, own_ptr, addresses_ptr, rank, LAYOUT), n < N)


def all_reduce(launcher: Launcher, peers: definition.PeerBuffers, x: Tensor) -> None:
    block = triton.next_power_of_2(x.shape[1])
    launcher(
        _all_reduce, (len(x),), x, *peer_args(peers), N=x.shape[1], BN=block, num_warps=max(1, min(16, block // 512))
    )
