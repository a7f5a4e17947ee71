"""Shapes in which the token count is left open."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import msgspec

from tp_plugins.contract import TensorSpec
from tp_plugins.tensors import dtype_of, name_of
from tp_workers.ir.graph import AllGather, AllReduce, Graph

TOKENS = -1  # also TensorRT's mark for a dynamic dimension
PROBES = (3, 67, 4099)  # token counts on both sides of those at which a plugin changes its kernel


class Port(msgspec.Struct, frozen=True, array_like=True):
    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def fixed(cls, spec: TensorSpec) -> Port:
        return cls(spec.shape, name_of(spec.dtype))

    @classmethod
    def per_token(cls, spec: TensorSpec) -> Port:
        return cls((TOKENS, *spec.shape[1:]), name_of(spec.dtype))

    @classmethod
    def fitting(cls, specs: Sequence[TensorSpec]) -> Port | None:
        """The port that gives these specs at `PROBES`, if there is one."""
        port = cls(tuple(TOKENS if size == PROBES[-1] and size != first else size for first, size in
                         zip(specs[0].shape, specs[-1].shape, strict=False)), name_of(specs[0].dtype))  # fmt: skip
        return port if [port.at(tokens) for tokens in PROBES] == list(specs) else None

    @property
    def dynamic(self) -> bool:
        return TOKENS in self.shape

    def at(self, tokens: int) -> TensorSpec:
        return TensorSpec(tuple(tokens if size == TOKENS else size for size in self.shape), dtype_of(self.dtype))


def infer_ports(graph: Graph, given: Mapping[str, Port]) -> dict[str, Port]:
    """The port of every value that has one, from those of the values that no node makes."""
    probed = [_specs(graph, {value: port.at(tokens) for value, port in given.items()}) for tokens in PROBES]
    return {value: port for value in probed[0] if (port := Port.fitting([specs[value] for specs in probed]))}


def _specs(graph: Graph, specs: dict[str, TensorSpec]) -> dict[str, TensorSpec]:
    for node in graph.nodes:
        op, inputs = node.op, {role: specs[value] for role, value in node.inputs.items()}
        if isinstance(op, AllReduce):
            specs[node.outputs[0]] = inputs["x"]
        elif isinstance(op, AllGather):
            specs[node.outputs[0]] = TensorSpec((inputs["x"].shape[0], sum(op.widths)), inputs["x"].dtype)
        else:
            specs.update(zip(node.outputs, op.outputs(inputs), strict=False))
    return specs
