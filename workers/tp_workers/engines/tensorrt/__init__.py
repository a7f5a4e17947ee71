"""The fused network as TensorRT plans. Where the library has no plugin layers, the plugins run between plans."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from torch import Tensor

from tp_plugins.batch import Batch
from tp_plugins.contract import Plugin, Tensors, TensorSpec
from tp_workers.engines import Program
from tp_workers.engines.cuda import launch
from tp_workers.engines.tensorrt.cutting import cut
from tp_workers.engines.tensorrt.execution import Plans, Runner, allocate
from tp_workers.engines.tensorrt.library import PLUGIN_LAYERS, toolchain
from tp_workers.engines.tensorrt.lowering import Segment
from tp_workers.engines.tensorrt.ports import Port
from tp_workers.engines.walk import Walk
from tp_workers.fusion import fuse
from tp_workers.messages import Prebuilt
from tp_workers.network import Network
from tp_workers.recipes import Context

plans = functools.cache(Plans)  # a process is one rank


class _Program:
    """Cuts the network at its first run, which shows the widths and types of its inputs."""

    def __init__(self, network: Network, stored: Mapping[str, Tensor], context: Context) -> None:
        self._network, self._stored, self._context = fuse(network), stored, context
        self._walk: Walk | None = None
        self._runners: dict[int, Runner] = {}

    def __call__(self, batch: Batch, *inputs: Tensor) -> tuple[Tensor, ...]:
        if self._walk is None:
            network = self._network
            read = {value for node in network.nodes for value in node.inputs.values()}
            given = {value: Port.fixed(TensorSpec.of(self._stored[value])) for value in read if value in self._stored}
            given |= {name: Port.per_token(TensorSpec.of(x)) for name, x in zip(network.inputs, inputs, strict=True)}
            network = cut(network, given, PLUGIN_LAYERS)
            self._runners = {id(n.op): Runner(n.op, plans()) for n in network.nodes if isinstance(n.op, Segment)}
            self._walk = Walk(network, self._stored, self._context, self._apply)
        return self._walk(batch, *inputs)

    def _apply(self, plugin: Plugin, batch: Batch, inputs: Tensors) -> tuple[Tensor, ...]:
        runner = self._runners.get(id(plugin))
        return runner(batch, inputs) if runner else launch(plugin, batch, inputs, allocate)


def build(network: Network, stored: Mapping[str, Tensor], context: Context) -> Program:
    return _Program(network, stored, context)


def adopt(prebuilt: Prebuilt) -> str | None:
    """Take an engine folder's plans for this rank. If they do not suit it, returns a notice that says why."""
    if differences := prebuilt.toolchain.differences(toolchain()):
        return (
            f"rebuilding the plans of {prebuilt.folder}: {differences}. They are cached from now on; "
            "`tp-runtime build` brings the folder up to date"
        )
    plans().prebuilt.update(prebuilt.plans)
    return None
