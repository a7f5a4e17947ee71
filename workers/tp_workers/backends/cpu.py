"""The unfused network, through each plugin's PyTorch reference."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from tp_workers.engines import Program
from tp_workers.engines.walk import Walk
from tp_workers.network import Network
from tp_workers.recipes import Context


def build(network: Network, stored: Mapping[str, Tensor], context: Context) -> Program:
    return Walk(network, stored, context, lambda plugin, batch, inputs: plugin.reference(batch, inputs))
