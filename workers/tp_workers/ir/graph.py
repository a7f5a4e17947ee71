"""One rank's part of a model, as plain data. Values are named by strings."""

from __future__ import annotations

from typing import Literal

import msgspec

from tp_plugins.cache import CacheSpec
from tp_plugins.contract import TensorSpec
from tp_plugins.dora import Dora
from tp_plugins.lora import Lora
from tp_plugins.registry import AnyPlugin
from tp_plugins.tensors import dtype_of
from tp_workers.distributed import Group
from tp_workers.weights.loaders import AnyWeightLoader
from tp_workers.weights.sources import Range


class AllReduce(msgspec.Struct, frozen=True, tag=True):
    """Sums `x` over the group, in place. With `overlapped`, it runs in chunks beside the GEMM that makes `x`."""

    group: Group
    overlapped: bool = False


class AllGather(msgspec.Struct, frozen=True, tag=True):
    """Joins each member's `x` [tokens, width] side by side."""

    group: Group
    widths: tuple[int, ...]


class Node(msgspec.Struct, frozen=True):
    op: AnyPlugin | AllReduce | AllGather
    inputs: dict[str, str]  # role -> value
    outputs: tuple[str, ...]


class Graph(msgspec.Struct, frozen=True):
    """Nodes in running order. A value that no node makes is one of `inputs`, a weight or a cache."""

    inputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]


def without_adapters(graph: Graph) -> Graph:
    nodes, same_as = [], dict[str, str]()
    for node in graph.nodes:
        inputs = {role: same_as.get(value, value) for role, value in node.inputs.items()}
        if isinstance(node.op, Lora | Dora):
            same_as[node.outputs[0]] = inputs["y"]
        else:
            nodes.append(msgspec.structs.replace(node, inputs=inputs))
    return Graph(graph.inputs, tuple(nodes), tuple(same_as.get(value, value) for value in graph.outputs))


class AdapterTarget(msgspec.Struct, frozen=True):
    """A module that adapters may change. Its index among the shard's targets is its number in the adapter table."""

    name: str
    kind: Literal["linear", "norm", "embedding", "experts"]
    shape: tuple[int, ...]  # of the whole weight, or of one expert's
    rows: Range  # the part that this rank holds
    columns: Range | None = None
    summed_over: Group = ()  # the ranks whose outputs add up, for a row-parallel layer
    gemm: AnyPlugin | None = None  # with `weights` and `first_row`, where DoRA finds the rows
    weights: dict[str, str] = {}
    first_row: int = 0
    experts: int = 0  # how many, where the target is one projection of all of a layer's routed experts
    interleaved: bool = False  # gate's and up's rows alternate in the model's fused parameter


def cache_value(name: str, role: str) -> str:
    return f"{name}.{role}"


class Shard(msgspec.Struct, frozen=True):
    """Graphs and what they share. Loader `name` makes the value `name:role` for each of its roles."""

    dtype: str
    graphs: dict[str, Graph]
    weights: dict[str, AnyWeightLoader]
    targets: tuple[AdapterTarget, ...]
    groups: tuple[Group, ...]  # that this rank belongs to, in an order that all members share
    caches: dict[str, CacheSpec] = {}  # plugins know them by their place here

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        return tuple(self.caches.values())

    def cache_tensors(self) -> dict[str, TensorSpec]:
        """One block of each value that a cache makes."""
        return {
            cache_value(name, tensor.role): TensorSpec(tensor.shape, dtype_of(tensor.dtype))
            for name, spec in self.caches.items()
            for tensor in spec.tensors
        }

    @property
    def hidden_size(self) -> int:
        return self.targets[-1].shape[1]

    @property
    def weight_bytes(self) -> int:
        return sum(spec.nbytes for loader in self.weights.values() for spec in loader.specs().values())
