"""The embedding and the head, split by vocabulary."""

from __future__ import annotations

from dataclasses import dataclass

from tp_plugins.embedding import Embedding
from tp_plugins.gemm import Gemm
from tp_runtime.models.layers.builder import Builder
from tp_runtime.models.layers.gemm import Product, Projection
from tp_runtime.models.layers.linear import adapt
from tp_runtime.models.layers.sharding import split
from tp_workers.ir.graph import Site
from tp_workers.weights.sources import Range, Slice


@dataclass(frozen=True)
class Vocabulary:
    size: int
    hidden_size: int
    tied: bool
    embedding: str = "model.embed_tokens"
    head: str = "lm_head"

    def embed(self, net: Builder, tokens: str) -> str:
        ids, weights = self._ids(net), {"weight": self._weight(net, self.embedding)}
        shape = self.size, self.hidden_size
        module = net.site(Site(self.embedding, "embedding", shape, ids, summed_over=net.group, weights=weights))
        return net.sum_over_ranks(net.add(Embedding(module, ids.start, ids.stop == self.size), rows=tokens, **weights))

    def add_heads(self, net: Builder) -> None:
        """The networks `head` and `adapted_head`, from hidden states to this rank's logits."""
        weights = {"weight": self._weight(net, self.embedding if self.tied else self.head)}
        net.close_network("head", ["hidden"], [net.add(Gemm(), x="hidden", **weights)])
        product = Product(net.add(Gemm(), x="hidden", **weights), Gemm(), weights)
        projection = Projection(self.head, (self.size, self.hidden_size), self._ids(net))
        net.close_network("adapted_head", ["hidden"], [adapt(net, "hidden", [projection], product)])

    def _ids(self, net: Builder) -> Range:
        return split(self.size, len(net.group))[net.rank]

    def _weight(self, net: Builder, module: str) -> str:
        name = f"{module}.weight"
        return net.stack(name, [Slice(net.source(name, (self.size, self.hidden_size)), self._ids(net))])
