"""The fused graph as TensorRT plans. Where the library has no plugin layers, the plugins run between plans."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Plugin, Tensors, TensorSpec
from tp_plugins.epilogue import Epilogue
from tp_plugins.launcher import Launcher
from tp_workers.backends import Program
from tp_workers.backends.eager import EagerProgram, Observer
from tp_workers.backends.tensorrt.cutting import cut, without_partials
from tp_workers.backends.tensorrt.device import Branch
from tp_workers.backends.tensorrt.execution import Plans, Runner, allocate
from tp_workers.backends.tensorrt.library import PLUGIN_LAYERS
from tp_workers.backends.tensorrt.lowering import Segment, toolchain
from tp_workers.backends.tensorrt.ports import Port
from tp_workers.ir.fusion import fuse
from tp_workers.ir.graph import Graph
from tp_workers.protocol.messages import Prebuilt
from tp_workers.weights.loaders import Context

launch = Plugin.start  # how a plugin runs between plans
plans = functools.cache(Plans)  # a process is one rank
release = plans.cache_clear
_branch = functools.cache(Branch)


@dataclass(frozen=True)
class _AfterPlan(Launcher):
    """Launches the epilogue of a GEMM that may be running on the branch. Only the shrink does not read it.

    No kernel before the shrink has waited for its input, so it must launch without PDL.
    """

    inner: Launcher = field(default_factory=Launcher)

    def __call__(self, kernel: Any, *arguments: Any, **constants: Any) -> None:
        _branch().join()
        self.inner(kernel, *arguments, **constants)

    def beside_gemm(self) -> Launcher:
        return replace(self.inner, pdl=False)


class _Program:
    """Cuts the graph at its first run, which shows the widths and types of its inputs.

    TensorRT's kernels do not release their dependents early, as ours do. So that the LoRA shrink still hides behind
    the GEMM, a plan that an epilogue follows runs on a second stream.
    """

    def __init__(self, graph: Graph, stored: Mapping[str, Tensor], context: Context) -> None:
        self._graph, self._stored, self._context = fuse(graph), stored, context
        self._program: EagerProgram | None = None
        self._runners: dict[int, Runner] = {}  # here and below, an operator is keyed by its id
        self._on_branch: set[int] = set()
        self._epilogues: set[int] = set()  # that follow a plan

    def __call__(self, batch: ForwardBatch, *inputs: Tensor, observer: Observer | None = None) -> tuple[Tensor, ...]:
        if observer and PLUGIN_LAYERS:  # a plan would hide its plugins, so launch the same kernels outside it
            unplanned = EagerProgram(without_partials(self._graph, True), self._stored, self._context, Plugin.start)
            return unplanned(batch, *inputs, observer=observer)
        self._program = self._program or self._cut(inputs)
        return self._program(batch, *inputs, observer=observer)

    def _cut(self, inputs: Sequence[Tensor]) -> EagerProgram:
        graph, stored = self._graph, self._stored
        read = {value for node in graph.nodes for value in node.inputs.values()}
        given = {value: Port.fixed(TensorSpec.of(stored[value])) for value in read if value in stored}
        given |= {name: Port.per_token(TensorSpec.of(x)) for name, x in zip(graph.inputs, inputs, strict=True)}
        graph = cut(graph, given, PLUGIN_LAYERS)
        for node, after in itertools.zip_longest(graph.nodes, graph.nodes[1:]):
            if isinstance(node.op, Segment):
                self._runners[id(node.op)] = Runner(node.op, plans(), self._context.device)
                if after and isinstance(after.op, Epilogue):
                    self._epilogues.add(id(after.op))
                    if after.inputs["x"] not in node.outputs:
                        self._on_branch.add(id(node.op))
        return EagerProgram(graph, stored, self._context, self._apply)

    def _apply(self, plugin: Plugin, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        launcher = batch.launcher
        if runner := self._runners.get(id(plugin)):
            beside = id(plugin) in self._on_branch and not launcher.compile_only
            return runner(batch, inputs, _branch() if beside else None)
        if id(plugin) in self._epilogues:
            batch = replace(batch, launcher=_AfterPlan(**launcher.settings(), inner=launcher))
        return launch(plugin, batch, inputs, allocate)


def build(graph: Graph, stored: Mapping[str, Tensor], context: Context) -> Program:
    return _Program(graph, stored, context)


def adopt(prebuilt: Prebuilt) -> str | None:
    """Take an engine folder's plans for this rank. If they do not suit it, returns a notice that says why."""
    if differences := prebuilt.toolchain.differences(toolchain()):
        return (
            f"rebuilding the plans of {prebuilt.folder}: {differences}. They are cached from now on; "
            "`tp-runtime build` brings the folder up to date"
        )
    plans().prebuilt.update(prebuilt.plans)
    return None
