"""The unfused graph, through each plugin's PyTorch reference."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from tp_workers.backends import Program
from tp_workers.backends.eager import EagerProgram
from tp_workers.ir.graph import Graph
from tp_workers.weights.loaders import Context


def build(graph: Graph, stored: Mapping[str, Tensor], context: Context) -> Program:
    return EagerProgram(graph, stored, context, lambda plugin, batch, inputs: plugin.reference(batch, inputs))
