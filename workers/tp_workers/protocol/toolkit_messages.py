"""The commands of the layer toolkit: tensors in, tensors out. The reply to each is `Done`."""

from __future__ import annotations

import msgspec

from tp_workers.distributed import Group
from tp_workers.ir.graph import AdapterTarget, Graph
from tp_workers.protocol import Message
from tp_workers.weights.loaders import AnyWeightLoader
from tp_workers.weights.sources import InlineTensor


class Needs(msgspec.Struct, frozen=True):
    """The rank connects and loads those that are new to it, in this order, which all ranks share."""

    groups: tuple[Group, ...] = ()
    weights: dict[str, AnyWeightLoader] = {}


class Gain(msgspec.Struct, frozen=True):
    """Make DoRA's magnitude / norm(W + B A) at `pointer`, from the weight that the rank holds. All are float32."""

    pointer: int
    target: AdapterTarget
    a: InlineTensor
    b: InlineTensor
    magnitude: InlineTensor


class Put(Message, frozen=True):
    """Add this rank's parts of adapter tensors to its pool, by pointer."""

    tensors: dict[int, InlineTensor] = {}
    needs: Needs = Needs()
    gain: Gain | None = None


class Free(Message, frozen=True):
    pointers: tuple[int, ...]


class Entry(msgspec.Struct, frozen=True, array_like=True):
    """One request's adapter on one module: pointers into the pool, or 0, and which of the stacked factors to use."""

    a: int = 0
    b: int = 0
    gain: int = 0
    index: int = 0


class Stage(msgspec.Struct, frozen=True):
    """A graph whose activations all have the same requests' tokens as their rows."""

    graph: Graph
    counts: list[int]  # each request's tokens
    entries: dict[int, list[Entry]]  # by module, one for each request
    max_rank: int


class Run(Message, frozen=True):
    engine: str
    needs: Needs
    inputs: dict[str, InlineTensor]
    stages: list[Stage]
    outputs: list[str]


class Done(Message, frozen=True):
    outputs: dict[str, InlineTensor] = {}


ToolkitCommand = Put | Free | Run
