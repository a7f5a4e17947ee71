"""A one-shot all-reduce over peer memory: each rank writes its term to every rank, and each adds up all the terms."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Tensors, TensorSpec
from tp_plugins.launcher import Launcher
from tp_plugins.norm import RmsNorm

MAX_RANKS = 16
LINE = 8 * MAX_RANKS  # bytes: a cache line, with an int64 for each rank
FAILURE, TIMEOUT = 0, 1  # words of a buffer's first line: 1 + the rank that never came, or 0; nanoseconds
_MAX_SECONDS = 1e9  # whose nanoseconds can be added to the clock's within an int64


def ordered_sum(terms: Iterable[Tensor]) -> Tensor:
    """The reference: a sum from first to last, in at least float32."""
    first, *others = terms
    total = first.to(torch.promote_types(first.dtype, torch.float32), copy=True)
    for term in others:
        total += term
    return total


class Layout(NamedTuple):
    """Of each rank's buffer: a line for `FAILURE` and `TIMEOUT`, a line of flags for each row, then the slots.

    Flag [row, rank] counts the all-reduces in which that rank has sent that row. The slots are [2, rows, ranks], and
    a row's all-reduces take the two halves in turn.
    """

    ranks: int
    rows: int
    slot_bytes: int  # a multiple of LINE

    @property
    def nbytes(self) -> int:
        return (1 + self.rows) * LINE + 2 * self.rows * self.ranks * self.slot_bytes


@dataclass(frozen=True)
class PeerBuffers:
    """One rank's view of the group's buffers, which start as zeros.

    Every rank must launch the same all-reduces in the same order, on one stream. A wait that times out sets `failure`
    on every rank, for good. From then on no kernel waits, and their results are meaningless.
    """

    layout: Layout
    rank: int
    own: Tensor  # int64: this rank's buffer
    addresses: Tensor  # int64 [ranks]: each rank's buffer, as this process has mapped it

    @property
    def failure(self) -> Tensor:
        return self.own[FAILURE]

    def set_timeout(self, seconds: float) -> None:
        """For the kernels that run from now on, in CUDA graphs too."""
        self.own[TIMEOUT].fill_(int(min(seconds, _MAX_SECONDS) * 1e9))

    def fits(self, x: Tensor) -> bool:
        return len(x) <= self.layout.rows and x.shape[1] * x.element_size() <= self.layout.slot_bytes

    def all_reduce(self, launcher: Launcher, x: Tensor) -> Tensor:
        """Sum `x` [tokens, N] in place, and return it."""
        from tp_plugins.all_reduce.kernels import all_reduce

        all_reduce(launcher, self, x)
        return x

    def all_reduce_norm(self, batch: ForwardBatch, norm: RmsNorm, inputs: Tensors) -> tuple[Tensor, ...]:
        """The outputs of `norm`, which has one group, for the sum of `x` over the ranks. It is one kernel."""
        from tp_plugins.norm.kernels import add_norm

        specs = norm.outputs({role: TensorSpec.of(tensor) for role, tensor in inputs.items()})
        outputs = tuple(spec.empty(self.own.device) for spec in specs)
        add_norm(batch, norm, inputs, outputs, self)
        return outputs
