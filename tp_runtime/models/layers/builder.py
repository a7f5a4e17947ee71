"""One rank's shard while it is being described."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tp_plugins.cache import CacheSpec
from tp_plugins.registry import AnyPlugin
from tp_runtime.checkpoints.quantization import Quantization
from tp_workers.distributed import Group
from tp_workers.ir.graph import AdapterTarget, AllGather, AllReduce, Graph, Node, Shard, cache_value
from tp_workers.weights.loaders import AnyWeightLoader, Stacked
from tp_workers.weights.sources import Slice, Source


@dataclass
class GraphBuilder:
    """Collects nodes, weight loaders, caches and adapter targets. It holds no tensors."""

    rank: int
    group: Group
    dtype: str
    source: Callable[[str, tuple[int, ...]], Source]  # a tensor, by its name and whole shape
    quantization: Quantization = field(default_factory=Quantization)
    targets: list[AdapterTarget] = field(default_factory=list)
    _weights: dict[str, AnyWeightLoader] = field(default_factory=dict)
    _caches: dict[str, CacheSpec] = field(default_factory=dict)
    _graphs: dict[str, Graph] = field(default_factory=dict)
    _nodes: list[Node] = field(default_factory=list)

    @property
    def kv_cache_dtype(self) -> str:
        return "float8_e4m3fn" if self.quantization.fp8_cache else self.dtype

    def add(self, op: AnyPlugin | AllReduce | AllGather, **inputs: str) -> str:
        return self.add_many(op, 1, **inputs)[0]

    def add_many(self, op: AnyPlugin | AllReduce | AllGather, outputs: int, **inputs: str) -> tuple[str, ...]:
        self._nodes.append(Node(op, inputs, tuple(f"%{len(self._nodes)}.{index}" for index in range(outputs))))
        return self._nodes[-1].outputs

    def sum_over_ranks(self, x: str, overlapped: bool = False) -> str:
        return self.add(AllReduce(self.group, overlapped), x=x) if len(self.group) > 1 else x

    def store(self, name: str, loader: AnyWeightLoader) -> dict[str, str]:
        """The values that the loader makes, by role. Layers that give one name share one copy."""
        return {role: f"{name}:{role}" for role in self._weights.setdefault(name, loader).specs()}

    def stack(self, name: str, parts: Sequence[Slice]) -> str:
        """The slices, concatenated by rows into one weight of the model's dtype."""
        return self.store(name, Stacked(tuple(parts), self.dtype))["weight"]

    def declare_cache(self, name: str, spec: CacheSpec) -> tuple[int, dict[str, str]]:
        """The cache's number, and its values by role. A layer that shares another's KV gives that layer's name."""
        if self._caches.setdefault(name, spec) != spec:
            raise ValueError(f"the cache {name} is {self._caches[name]}, so it cannot be shared as {spec}")
        return list(self._caches).index(name), {tensor.role: cache_value(name, tensor.role) for tensor in spec.tensors}

    def target(self, target: AdapterTarget) -> int:
        self.targets.append(target)
        return len(self.targets) - 1

    def close_graph(self, name: str, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        """The nodes added since the last call become a graph."""
        self._graphs[name] = Graph(tuple(inputs), tuple(self._nodes), tuple(outputs))
        self._nodes = []

    def shard(self) -> Shard:
        return Shard(self.dtype, self._graphs, self._weights, tuple(self.targets), (self.group,), self._caches)
