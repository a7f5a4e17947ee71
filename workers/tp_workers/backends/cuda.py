"""The fused graph, through each plugin's kernels."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from tp_plugins.contract import Plugin
from tp_workers.backends import Program
from tp_workers.backends.eager import EagerProgram
from tp_workers.ir.fusion import fuse
from tp_workers.ir.graph import Graph
from tp_workers.weights.loaders import Context


def build(graph: Graph, stored: Mapping[str, Tensor], context: Context) -> Program:
    return EagerProgram(fuse(graph), stored, context, Plugin.start)
