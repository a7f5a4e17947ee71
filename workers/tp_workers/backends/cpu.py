"""The unfused network, through each plugin's PyTorch reference."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from tp_workers.backends import Program
from tp_workers.backends.eager import Walk
from tp_workers.ir.graph import Network
from tp_workers.weights.loaders import Context


def build(network: Network, stored: Mapping[str, Tensor], context: Context) -> Program:
    return Walk(network, stored, context, lambda plugin, batch, inputs: plugin.reference(batch, inputs))
