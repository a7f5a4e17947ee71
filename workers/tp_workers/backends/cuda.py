"""The fused graph, through each plugin's kernels."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping

from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Plugin, Tensors
from tp_workers.backends import Program
from tp_workers.backends.eager import EagerProgram, Observer
from tp_workers.backends.overlap import Apply
from tp_workers.ir.fusion import fuse, join_gated_gemms
from tp_workers.ir.graph import Graph
from tp_workers.weights.loaders import Context


class _Program(EagerProgram):
    def __call__(self, batch: ForwardBatch, *inputs: Tensor, observer: Observer | None = None) -> tuple[Tensor, ...]:
        if batch.launcher.compile_only:
            observer = functools.partial(_skip_repeats, {})
        return super().__call__(batch, *inputs, observer=observer)


def build(graph: Graph, stored: Mapping[str, Tensor], context: Context) -> Program:
    return _Program(join_gated_gemms(fuse(graph)), stored, context, Plugin.start)


def _skip_repeats(
    results: dict[object, tuple[Tensor, ...]], apply: Apply, plugin: Plugin, batch: ForwardBatch, inputs: Tensors
) -> tuple[Tensor, ...]:
    """Most layers would only ask for the kernels of an earlier one again, while those wait for the GIL to compile."""
    key = _without_modules(plugin), *((role, x.shape, x.dtype) for role, x in inputs.items())
    if key not in results:
        results[key] = apply(plugin, batch, inputs)
    return results[key]


@functools.lru_cache(4096)
def _without_modules(plugin: Plugin) -> str:
    return re.sub(r"module=\d+", "", str(plugin))
