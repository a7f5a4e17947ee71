"""The embedding and the LM head, split by vocabulary."""

from __future__ import annotations

from dataclasses import dataclass

from tp_plugins.embedding import Embedding
from tp_plugins.gemm import Gemm
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.models.layers.gemm import GemmOutput, Projection
from tp_runtime.models.layers.linear import add_adapters
from tp_runtime.models.layers.sharding import split
from tp_workers.ir.graph import AdapterTarget
from tp_workers.weights.sources import Range, Slice


@dataclass(frozen=True)
class VocabParallelEmbedding:
    vocab_size: int
    hidden_size: int
    tied: bool
    embedding: str = "model.embed_tokens"
    head: str = "lm_head"

    def __call__(self, builder: GraphBuilder, tokens: str) -> str:
        ids, weights = self._ids(builder), {"weight": self._weight(builder, self.embedding)}
        shape = self.vocab_size, self.hidden_size
        module = builder.target(
            AdapterTarget(self.embedding, "embedding", shape, ids, summed_over=builder.group, weights=weights)
        )
        return builder.sum_over_ranks(
            builder.add(Embedding(module, ids.start, ids.stop == self.vocab_size), rows=tokens, **weights)
        )

    def add_lm_head(self, builder: GraphBuilder) -> None:
        """The graphs `head` and `adapted_head`, from hidden states to this rank's logits."""
        weights = {"weight": self._weight(builder, self.embedding if self.tied else self.head)}
        builder.close_graph("head", ["hidden"], [builder.add(Gemm(), x="hidden", **weights)])
        gemm = GemmOutput(builder.add(Gemm(), x="hidden", **weights), Gemm(), weights)
        projection = Projection(self.head, (self.vocab_size, self.hidden_size), self._ids(builder))
        builder.close_graph("adapted_head", ["hidden"], [add_adapters(builder, "hidden", [projection], gemm)])

    def _ids(self, builder: GraphBuilder) -> Range:
        return split(self.vocab_size, len(builder.group))[builder.rank]

    def _weight(self, builder: GraphBuilder, module: str) -> str:
        name = f"{module}.weight"
        return builder.stack(
            name, [Slice(builder.source(name, (self.vocab_size, self.hidden_size)), self._ids(builder))]
        )
