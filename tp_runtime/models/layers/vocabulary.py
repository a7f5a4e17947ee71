"""Embeddings and the LM head, split by vocabulary."""

from __future__ import annotations

from dataclasses import dataclass

from tp_plugins.embedding import Embedding
from tp_plugins.gemm import Gemm
from tp_plugins.soft_cap import SoftCap
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.models.layers.gemm import GemmOutput, Projection
from tp_runtime.models.layers.linear import add_adapters
from tp_runtime.models.layers.sharding import split
from tp_workers.ir.graph import AdapterTarget
from tp_workers.weights.sources import Range, Slice


@dataclass(frozen=True)
class VocabParallelEmbedding:
    name: str
    vocab_size: int
    width: int
    scale: float = 1.0

    def __call__(self, builder: GraphBuilder) -> str:
        shape = self.vocab_size, self.width
        ids, weights = _shard(builder, self.name, shape)
        module = builder.target(
            AdapterTarget(self.name, "embedding", shape, ids, summed_over=builder.group, weights=weights)
        )
        op = Embedding(module, ids.start, ids.stop == self.vocab_size, self.scale)
        return builder.sum_over_ranks(builder.add(op, rows="tokens", **weights))


def add_lm_head(builder: GraphBuilder, stored_as: str, shape: tuple[int, int], soft_cap: SoftCap | None) -> None:
    """The graphs `head` and `adapted_head`, from hidden states to this rank's logits, after and before any cap."""

    def close(name: str, logits: str) -> None:
        builder.close_graph(name, ["hidden"], [builder.add(soft_cap, x=logits), logits] if soft_cap else [logits])

    ids, weights = _shard(builder, stored_as, shape)
    close("head", builder.add(Gemm(), x="hidden", **weights))
    gemm = GemmOutput(builder.add(Gemm(), x="hidden", **weights), Gemm(), weights)
    close("adapted_head", add_adapters(builder, "hidden", [Projection("lm_head", shape, ids)], gemm))


def _shard(builder: GraphBuilder, module: str, shape: tuple[int, int]) -> tuple[Range, dict[str, str]]:
    """This rank's ids, and their rows of the module's weight."""
    name, ids = f"{module}.weight", split(shape[0], len(builder.group))[builder.rank]
    return ids, {"weight": builder.stack(name, [Slice(builder.source(name, shape), ids)])}
