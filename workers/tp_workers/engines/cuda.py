"""The fused network, through each plugin's kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from tp_plugins.batch import Batch
from tp_plugins.contract import Plugin, Tensors, TensorSpec
from tp_workers.engines import Program
from tp_workers.engines.walk import Walk
from tp_workers.fusion import fuse
from tp_workers.network import Network
from tp_workers.recipes import Context


def launch(
    plugin: Plugin,
    batch: Batch,
    inputs: Tensors,
    allocate: Callable[[TensorSpec, torch.device], Tensor] = TensorSpec.empty,
) -> tuple[Tensor, ...]:
    """The plugin's outputs, then its workspace."""
    device = batch.tokens.device
    specs = {role: TensorSpec.of(tensor) for role, tensor in inputs.items()}
    outputs = [allocate(spec, device) for spec in plugin.outputs(specs)]
    workspace = torch.empty(plugin.workspace(batch, specs), dtype=torch.uint8, device=device)
    plugin.launch(batch, inputs, outputs, workspace)
    return *outputs, workspace


def build(network: Network, stored: Mapping[str, Tensor], context: Context) -> Program:
    return Walk(fuse(network), stored, context, launch)
