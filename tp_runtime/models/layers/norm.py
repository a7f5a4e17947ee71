"""RMSNorm, and the residual stream whose sums share its kernel."""

from __future__ import annotations

from dataclasses import dataclass

from msgspec.structs import replace

from tp_plugins.norm import RmsNorm
from tp_runtime.checkpoints.config import ModelConfig
from tp_runtime.models.layers.builder import GraphBuilder
from tp_workers.ir.graph import AdapterTarget
from tp_workers.weights.sources import Range, Slice


@dataclass(frozen=True)
class RMSNorm:
    name: str
    size: int
    eps: float

    def declare(self, builder: GraphBuilder, rows: Range | None = None) -> tuple[int, str]:
        """The norm's index among the adapter targets, and its weight, of which a rank holds all or these `rows`."""
        name, shape = f"{self.name}.weight", (self.size,)
        module = builder.target(AdapterTarget(self.name, "norm", shape, rows or Range(0, self.size)))
        return module, builder.stack(name, [Slice(builder.source(name, shape), rows)])


class ResidualStream:
    """The hidden states between layers. `add` and `scale` emit no node: the `read` that follows does their work."""

    _op: RmsNorm  # the next `read`, as far as it is known
    _inputs: dict[str, str]

    def __init__(self, builder: GraphBuilder, config: ModelConfig, embeddings: str) -> None:
        self._builder, self._config = builder, config
        self._begin(x=embeddings)

    @property
    def residual(self) -> str:
        """The hidden states at the last `read`, before its norm."""
        return self._inputs["residual"]

    def add(self, x: str, norm: str | None = None, multiplier: float = 1.0) -> None:
        """Add multiplier * norm(x), where `norm` names a module."""
        self._op, self._inputs["x"] = replace(self._op, scale=multiplier), x
        if norm:
            module, self._inputs["post_weight"] = self._declare(norm)
            self._op = replace(self._op, post_module=module)

    def scale(self, name: str) -> None:
        """Multiply the sum by the checkpoint's scalar of this name."""
        self._inputs["layer_scale"] = self._builder.stack(name, [Slice(self._builder.source(name, (1,)))])

    def read(self, norm: str | None = None) -> str:
        """The hidden states [tokens, hidden_size], through the module `norm` if one is named."""
        if norm:
            module, self._inputs["weight"] = self._declare(norm)
            self._op = replace(self._op, module=module)
        normed, summed = self._builder.add_many(self._op, 2, **self._inputs)
        self._begin(residual=summed)
        return normed

    def _begin(self, **inputs: str) -> None:
        config, deferrable = self._config, self._builder.dtype != "float16"
        self._op, self._inputs = (
            RmsNorm(0, config.rms_norm_eps, offset=config.norm_offset, deferrable=deferrable),
            inputs,
        )

    def _declare(self, name: str) -> tuple[int, str]:
        return RMSNorm(name, self._config.hidden_size, self._config.rms_norm_eps).declare(self._builder)
