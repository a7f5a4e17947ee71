"""Epilogues whose sums depend neither on the batch's size nor on its highest LoRA rank."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from tp_plugins.adapter_table import USUAL_RANK
from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Specs, Tensors, TensorSpec
from tp_plugins.epilogue import Epilogue
from tp_plugins.epilogue.args import BLOCK_N, EpilogueArgs
from tp_plugins.rope import Rope

_MAX_SPLITS, _MIN_SPAN = 16, 512
_ALIGNMENT = 128  # of a split, so that every tile's depth divides it


class InvariantEpilogue(Epilogue, frozen=True):
    """`Epilogue` with fixed splits in its shrink. It has many variants, so its tail must not sum over columns."""

    def workspace(self, batch: ForwardBatch, inputs: Specs) -> int:
        return self._shrunk(batch, *inputs["x"].shape).nbytes

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.lora.kernels import _shrink

        x = inputs["x"]
        shrunk = self._shrunk(batch, *x.shape).inside(workspace)
        _, sections, splits, max_rank = shrunk.shape
        lanes = min(len(batch.shrinks), max(len(batch.tiles), max_rank // batch.rank_block))
        row_bytes = 128 if batch.rank_block > 32 else 256
        # With 4 warps, high ranks would take another kind of MMA instruction than low ones.
        batch.launcher.beside_gemm()(
            _shrink, (sections, splits, lanes), x, shrunk, batch.shrinks, batch.adapters.entries, self.module,
            MODULES=batch.adapters.modules, SECTIONS=sections, MAX_RANK=max_rank, K=x.shape[1], SPLITS=splits,
            SPAN=_span(x.shape[1]), TILE=batch.tile, BR=batch.rank_block, BK=row_bytes // x.element_size(),
            OVERLAP_GEMM=inputs["y"].dim() == 3, num_warps=2, num_stages=4,
        )  # fmt: skip
        self.expand(batch, shrunk, inputs, outputs)

    def _shrunk(self, batch: ForwardBatch, tokens: int, depth: int) -> TensorSpec:
        return TensorSpec((tokens, len(self.widths), -(-depth // _span(depth)), batch.max_rank), torch.float32)


class InvariantRope(Rope, frozen=True):
    """`Rope` as a kernel with a single variant, for layers whose norms of q and k sum over a head."""

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        batch = dataclasses.replace(batch, rank_limit=USUAL_RANK)  # it reads no A or B
        self.launch_as_tail(batch, _OneChunk(inputs["y"], self.widths), inputs, outputs)


class _OneChunk(EpilogueArgs):
    def chunks_per_block(self, batch: ForwardBatch, chunks: int, block_n: int = BLOCK_N) -> int:
        return 1


def _span(depth: int) -> int:
    splits = max(1, min(_MAX_SPLITS, depth // _MIN_SPAN))
    return -(-depth // (splits * _ALIGNMENT)) * _ALIGNMENT
