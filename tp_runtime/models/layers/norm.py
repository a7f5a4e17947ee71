"""RMSNorm. Every rank holds the whole weight."""

from __future__ import annotations

from dataclasses import dataclass

from tp_plugins.norm import RmsNorm
from tp_runtime.models.layers.builder import GraphBuilder
from tp_workers.ir.graph import AdapterTarget
from tp_workers.weights.sources import Range, Slice


@dataclass(frozen=True)
class RMSNorm:
    name: str
    size: int
    eps: float

    def declare(self, builder: GraphBuilder) -> tuple[int, str]:
        """The norm's index among the adapter targets, and its weight."""
        name, shape = f"{self.name}.weight", (self.size,)
        module = builder.target(AdapterTarget(self.name, "norm", shape, Range(0, self.size)))
        return module, builder.stack(name, [Slice(builder.source(name, shape))])

    def __call__(self, builder: GraphBuilder, x: str, residual: str | None) -> tuple[str, str]:
        """norm(x + residual), and that sum."""
        module, weight = self.declare(builder)
        added = {"residual": residual} if residual else {}
        normed, summed = builder.add_many(RmsNorm(module, self.eps), 2, x=x, weight=weight, **added)
        return normed, summed
