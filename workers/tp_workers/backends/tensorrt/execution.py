"""Loads plans and enqueues them on a rank's tensors."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Tensors, TensorSpec
from tp_plugins.errors import RankError
from tp_workers.backends.tensorrt import adapter, device
from tp_workers.backends.tensorrt.library import JUST_IN_TIME, LOG, trt
from tp_workers.backends.tensorrt.lowering import Profile, Segment, build_plan
from tp_workers.backends.tensorrt.store import Store

_ALIGNMENT = 256  # of every address that TensorRT is given
# TensorRT-RTX compiles a kernel for each token count that it meets, so it is shown only these.
ROUND_COUNTS = (1, 16, 32, 64, 128, 256, 384, 512, 768, 1024, 1536, *range(2048, 8192, 1024), *range(8192, 65537, 4096))


def rounded(tokens: int) -> int:
    """The rows that a plan computes for this many tokens. The rest are padding."""
    return ROUND_COUNTS[bisect.bisect_left(ROUND_COUNTS, tokens)] if JUST_IN_TIME else tokens


def counts_by_profile(segment: Segment, tokens: int) -> dict[Profile, list[int]]:
    """The plans that batches of up to this many tokens use, each with its round counts."""
    counts = defaultdict(list)
    for rows in (*(count for count in ROUND_COUNTS if count < tokens), rounded(tokens)):
        counts[segment.profile(rows)].append(rows)
    return counts


def allocate(spec: TensorSpec, torch_device: torch.device) -> Tensor:
    """A tensor with room behind it for a plan's padding rows."""
    return torch.empty(rounded(spec.shape[0]), *spec.shape[1:], dtype=spec.dtype, device=torch_device)[: spec.shape[0]]


def _with_room(x: Tensor, rows: int) -> Tensor:
    """`x`, or a copy if a plan cannot read that many rows at its address."""
    room = x.untyped_storage().nbytes() // x.element_size() - x.storage_offset()
    if x.is_contiguous() and x.data_ptr() % _ALIGNMENT == 0 and room >= rows * (x.numel() // len(x)):
        return x
    copy = x.new_empty(rows, *x.shape[1:])
    copy[: len(x)] = x
    return copy


class Plans:
    """The plans that this process has loaded. They run one at a time, so they share their scratch memory."""

    def __init__(self) -> None:
        self.store = Store()
        self.prebuilt: dict[str, bytes] = {}  # from an engine folder
        self._loaded: dict[str, Plan] = {}
        self._scratch = torch.empty(0, dtype=torch.uint8)
        self._runtime: Any = None

    def get(self, segment: Segment, profile: Profile, torch_device: torch.device) -> Plan:
        key = segment.key(profile)
        if key not in self._loaded:
            engine = self._engine(key, segment, profile)
            if (size := max(engine.device_memory_size_v2, _ALIGNMENT)) > len(self._scratch):
                self._scratch = torch.empty(size, dtype=torch.uint8, device=torch_device)
            self._loaded[key] = Plan(segment.tuned(profile), engine, self._scratch, self.store, f"{key}.kernels")
        return self._loaded[key]

    def _engine(self, key: str, segment: Segment, profile: Profile) -> Any:
        adapter.register()
        self._runtime = self._runtime or trt.Runtime(LOG)
        data = self.prebuilt.pop(key, None) or self.store.get(f"{key}.plan")
        engine = self._runtime.deserialize_cuda_engine(data) if data else None
        if engine is None:
            data = build_plan(segment, profile)
            if (engine := self._runtime.deserialize_cuda_engine(data)) is None:
                raise LOG.failure(f"load a plan on {device.card()}")
            self.store.put(f"{key}.plan", data)
        return engine


class Plan:
    """A loaded plan. Layers of one shape take turns in it, each with its own addresses.

    A CUDA graph depends on the state of the execution context that it was captured from. So each token count that is
    prepared has a context of its own, whose shapes never change. Other counts share one.
    """

    def __init__(self, segment: Segment, engine: Any, scratch: Tensor, store: Store, kernels: str) -> None:
        self._segment, self._engine, self._scratch = segment, engine, scratch
        self._store, self._kernels, self._device = store, kernels, scratch.device
        self.ports = {name: segment.ports[name] for name in segment.graph.outputs}
        self.prepared: dict[int, Any] = {}
        self._shared: Any = None
        self._config = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if JUST_IN_TIME:
            self._config = engine.create_runtime_config()
            self._config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
            strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            self._config.dynamic_shapes_kernel_specialization_strategy = strategy
            self._cache = self._config.create_runtime_cache()
            if saved := store.get(kernels):
                self._cache.deserialize(saved)
            self._config.set_runtime_cache(self._cache)

    def outputs(self, rows: int) -> dict[str, Tensor]:
        return {name: port.at(rows).empty(self._device) for name, port in self.ports.items()}

    def prepare(self, batch: ForwardBatch, inputs: Tensors, counts: Iterable[int], stream: int) -> None:
        """Give each count its context, and run that once on the inputs' first rows, since a first run may compile."""
        missing = [rows for rows in counts if rows not in self.prepared]
        for rows in missing:
            _refuse_capture(stream, rows)
            context = self._context()
            self._set_shapes(context, rows)
            self._execute(context, batch, {**inputs, **self.outputs(rows)}, stream)
            self.prepared[rows] = context
        if missing and JUST_IN_TIME:
            self._store.put(self._kernels, bytes(self._cache.serialize()))

    def enqueue(self, batch: ForwardBatch, tensors: Tensors, rows: int, stream: int) -> None:
        """`tensors` has the inputs, outputs and resident tensors by name."""
        if (context := self.prepared.get(rows)) is None:
            _refuse_capture(stream, rows)
            context = self._shared = self._shared or self._context()
            self._set_shapes(context, rows)
        self._execute(context, batch, tensors, stream)

    def _context(self) -> Any:
        if (context := self._engine.create_execution_context(self._config)) is None:
            raise LOG.failure("make an execution context")
        context.set_device_memory(self._scratch.data_ptr(), len(self._scratch))
        return context

    def _set_shapes(self, context: Any, rows: int) -> None:
        for name in self._segment.graph.inputs:
            if not context.set_input_shape(name, self._segment.ports[name].at(rows).shape):
                raise LOG.failure(f"give a plan {rows} tokens")

    def _execute(self, context: Any, batch: ForwardBatch, tensors: Tensors, stream: int) -> None:
        names = (*self._segment.graph.inputs, *self._segment.graph.outputs)
        with adapter.calling(batch, tensors):
            bound = all(context.set_tensor_address(name, tensors[name].data_ptr()) for name in names)
            if not bound or not context.execute_async_v3(stream):
                raise LOG.failure("run a plan")


def _refuse_capture(stream: int, rows: int) -> None:
    if device.is_capturing(stream):
        raise RankError(f"a TensorRT plan met {rows} tokens for the first time while a graph was being captured")


class Runner:
    """Runs one segment, through the plan for the batch's token count."""

    def __init__(self, segment: Segment, plans: Plans, torch_device: torch.device) -> None:
        self._segment, self._plans, self._device = segment, plans, torch_device
        self._by_profile: dict[Profile, Plan] = {}
        self._dynamic = [name for name in segment.graph.inputs if segment.ports[name].dynamic]

    def __call__(self, batch: ForwardBatch, inputs: Tensors, branch: device.Branch | None = None) -> tuple[Tensor, ...]:
        """The outputs, then memory that must outlive the launch. With `branch`, the caller must join it."""
        tokens = len(inputs[self._dynamic[0]]) if self._dynamic else 1
        rows, stream = rounded(tokens), torch.cuda.current_stream().cuda_stream
        padded = {name: _with_room(inputs[name], rows) for name in self._dynamic}
        inputs, compile_only = {**inputs, **padded}, batch.launcher.compile_only
        plan = self._plan(self._segment.profile(rows))
        if JUST_IN_TIME and rows not in plan.prepared:
            # A rank runs its largest batch as it starts, so no later step has to wait for the compiler.
            for profile, counts in counts_by_profile(self._segment, tokens).items():
                self._plan(profile).prepare(batch, inputs, counts, stream)
        elif compile_only:  # these are the graphs' counts
            plan.prepare(batch, inputs, [rows], stream)
        outputs = plan.outputs(rows)
        if not (compile_only and JUST_IN_TIME):  # plugin layers have kernels to compile for each batch
            plan.enqueue(batch, {**inputs, **outputs}, rows, branch.fork(stream) if branch else stream)
        return *(
            y[:tokens] if self._segment.ports[name].dynamic else y for name, y in outputs.items()
        ), *padded.values()

    def _plan(self, profile: Profile) -> Plan:
        if profile not in self._by_profile:
            self._by_profile[profile] = self._plans.get(self._segment, profile, self._device)
        return self._by_profile[profile]
