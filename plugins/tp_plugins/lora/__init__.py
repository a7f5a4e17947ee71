"""The low-rank update of a linear layer, with another adapter for every sequence."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Plugin, Specs, Tensors, TensorSpec

# By the block of ranks: the most splits of K, and the fewest inputs in one. The epilogue pays for each split.
_SPLITS = {16: (16, 512), 32: (16, 1024), 64: (8, 512)}


def sections(first_module: int, widths: Sequence[int]) -> Iterator[tuple[int, slice]]:
    """Each module of a fused layer (q, k and v, say) with its columns of the output."""
    column = 0
    for module, width in enumerate(widths, first_module):
        yield module, slice(column, column + width)
        column += width


class Lora(Plugin, frozen=True):
    """`x` [tokens, K] and `y` [tokens, sum(widths)] -> y + scale * (x A^T) B^T.

    The modules that share `x` have consecutive numbers in the adapter table, from `module`.
    """

    module: int
    widths: tuple[int, ...]

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        return (inputs["y"],)

    def workspace(self, batch: ForwardBatch, inputs: Specs) -> int:
        return shrunk_bytes(batch, inputs["x"].shape, len(self.widths))

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        x, y = inputs["x"], inputs["y"].clone()
        for span in batch.sequences.spans():
            for module, columns in sections(self.module, self.widths):
                weights = batch.adapters.get(span.adapter_slot, module)
                if weights.a is not None and weights.b is not None:
                    y[span.rows, columns] += (x[span.rows] @ weights.a.T * weights.scale) @ weights.b.T
        return (y,)

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.epilogue.args import EpilogueArgs
        from tp_plugins.epilogue.plain import store_plain
        from tp_plugins.lora.kernels import shrink

        shrunk = shrink(batch, inputs["x"], self.module, len(self.widths), workspace, overlap_gemm=False)
        store_plain(batch, EpilogueArgs(inputs["y"], self.widths, self.module, shrunk=shrunk), outputs[0])


def shrink_splits(batch: ForwardBatch, depth: int) -> int:
    """Small batches split K, so that the shrink has enough thread blocks to end before the base GEMM does."""
    most, span = _SPLITS[batch.rank_block]
    return max(1, min(most, depth // span)) if batch.decoding else 1


def shrunk_bytes(batch: ForwardBatch, x_shape: tuple[int, ...], modules: int) -> int:
    """The size of x A^T: float32 [tokens, modules, splits, max_rank]."""
    return 4 * x_shape[0] * modules * shrink_splits(batch, x_shape[1]) * batch.max_rank
