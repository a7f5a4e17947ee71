"""The ways to run a graph. A new backend adds one line to `_BACKENDS`."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from types import ModuleType

from torch import Tensor

from tp_workers.ir.graph import Graph
from tp_workers.weights.loaders import Context

# Takes a batch and the graph's inputs in order, and gives its outputs. The kernel check also passes an `observer`.
Program = Callable[..., tuple[Tensor, ...]]

_BACKENDS = {
    "cpu": "tp_workers.backends.cpu",
    "cuda": "tp_workers.backends.cuda",
    "tensorrt": "tp_workers.backends.tensorrt",
}


def load(engine: str) -> ModuleType:
    """Raises if the backend's libraries are missing."""
    return importlib.import_module(_BACKENDS[engine])


def builds_ahead(engine: str) -> bool:
    """Whether it can `adopt` what was built earlier. Such a backend runs only the graphs that a shard names."""
    return hasattr(load(engine), "adopt")


def release(engine: str) -> None:
    """Drop what the engine keeps for the whole process."""
    getattr(load(engine), "release", lambda: None)()


def build(engine: str, graph: Graph, stored: Mapping[str, Tensor], context: Context) -> Program:
    """`stored` holds the weights and caches. A program looks them up when it runs, so a cache may be replaced."""
    return load(engine).build(graph, stored, context)
