"""What an epilogue is to do, and how its kernel divides the work."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from tp_plugins.batch import ForwardBatch

COLUMNS = 64  # in a chunk, unless the tail decides
_MOST_CHUNKS = 16
_WARPS = 64  # to aim at, for each multiprocessor


class How(NamedTuple):
    """The compile-time shape of an epilogue."""

    width: int
    splits: int
    sections: int
    shrink_splits: int  # 0 without LoRA
    general: bool
    rank_block: int
    max_rank: int
    modules: int
    dora: bool
    bias: bool
    tile: int
    columns: int  # in one chunk of one run
    one_chunk: bool  # for each block


def launch_options(batch: ForwardBatch) -> dict[str, int]:
    return {"num_warps": 2 if batch.decoding else 4, "num_stages": 1}


@dataclass(frozen=True)
class Stages:
    """What to do to `y` before the tail."""

    y: Tensor
    widths: tuple[int, ...]
    module: int = 0
    shrunk: Tensor | None = None
    dora: bool = False
    bias: Tensor | None = None

    @property
    def splits(self) -> int:
        return self.y.shape[1] if self.y.dim() == 3 else 1

    def chunks_each(self, batch: ForwardBatch, chunks: int) -> int:
        """Of the chunks in a row, how many one block sweeps. Partials and large ranks go badly through a pipeline."""
        if batch.decoding and (self.splits > 1 or batch.general):
            return 1
        blocks = _WARPS * batch.launcher.multiprocessors // launch_options(batch)["num_warps"]
        return min(_MOST_CHUNKS, -(-chunks * len(batch.tiles) // blocks))

    def arguments(self, batch: ForwardBatch, out: Tensor, chunks: int, columns: int = COLUMNS) -> tuple[Any, ...]:
        """chunks, y, shrunk, bias, tiles, table, module and HOW. Without a bias, `out` stands in to give the type."""
        how = How(
            width=self.y.shape[-1],
            splits=self.splits,
            sections=len(self.widths),
            shrink_splits=0 if self.shrunk is None else self.shrunk.shape[2],
            general=batch.general,
            rank_block=batch.rank_block,
            max_rank=batch.max_rank,
            modules=batch.adapters.modules,
            dora=self.dora,
            bias=self.bias is not None,
            tile=batch.tile,
            columns=columns,
            one_chunk=batch.decoding and chunks == 1,
        )
        bias = out if self.bias is None else self.bias
        shrunk = self.y if self.shrunk is None else self.shrunk
        return chunks, self.y, shrunk, bias, batch.tiles, batch.adapters.entries, self.module, how
