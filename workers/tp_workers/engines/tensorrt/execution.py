"""Loads plans and enqueues them on a rank's tensors."""

from __future__ import annotations

import bisect
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from tp_plugins.batch import Batch
from tp_plugins.contract import Tensors, TensorSpec
from tp_plugins.errors import RankError
from tp_workers.engines.tensorrt import adapter, device
from tp_workers.engines.tensorrt.library import JUST_IN_TIME, LOG, trt
from tp_workers.engines.tensorrt.lowering import PROFILES, Profile, Segment, build_plan
from tp_workers.engines.tensorrt.store import Store

_COMPILERS = 16
_ALIGNMENT = 256  # of every address that TensorRT is given
# TensorRT-RTX compiles a kernel for each token count that it meets, so it is shown only these.
ROUND_COUNTS = (1, 16, 32, 64, 128, 256, 384, 512, 768, 1024, 1536, *range(2048, 8192, 1024), *range(8192, 65537, 4096))


def rounded(tokens: int) -> int:
    """The rows that a plan computes for this many tokens. The rest are padding."""
    return ROUND_COUNTS[bisect.bisect_left(ROUND_COUNTS, tokens)] if JUST_IN_TIME else tokens


def allocate(spec: TensorSpec, where: torch.device) -> Tensor:
    """A tensor with room behind it for a plan's padding rows."""
    return torch.empty(rounded(spec.shape[0]), *spec.shape[1:], dtype=spec.dtype, device=where)[: spec.shape[0]]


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

    def get(self, segment: Segment, profile: Profile, where: torch.device) -> Plan:
        key = segment.key(profile)
        if key not in self._loaded:
            engine = self._engine(key, segment, profile)
            if engine.device_memory_size_v2 > len(self._scratch):
                self._scratch = torch.empty(engine.device_memory_size_v2, dtype=torch.uint8, device=where)
            self._loaded[key] = Plan(segment, engine, self._scratch, self.store, f"{key}.kernels")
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
        self._store, self._kernels = store, kernels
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

    def prepare(self, batch: Batch, tensors: Tensors, rows: int, stream: int) -> None:
        """Make this count's context and run it once, with no useful result. Threads may prepare several at once."""
        device.use(batch.tokens.device)
        context, scratch = self._context(), torch.empty_like(self._scratch)
        self._set_shapes(context, rows)
        context.set_device_memory(scratch.data_ptr(), len(scratch))
        self._execute(context, batch, tensors, stream)
        device.wait_for(stream)
        context.set_device_memory(self._scratch.data_ptr(), len(self._scratch))
        self.prepared[rows] = context

    def save_kernels(self) -> None:
        self._store.put(self._kernels, bytes(self._cache.serialize()))

    def enqueue(self, batch: Batch, tensors: Tensors, rows: int, stream: int) -> None:
        """`tensors` has the inputs, outputs and resident tensors by name."""
        if (context := self.prepared.get(rows)) is None:
            _refuse_capture(stream, rows)
            context = self._shared = self._shared or self._context()
            self._set_shapes(context, rows)
            context.set_device_memory(self._scratch.data_ptr(), len(self._scratch))
        self._execute(context, batch, tensors, stream)

    def _context(self) -> Any:
        if (context := self._engine.create_execution_context(self._config)) is None:
            raise LOG.failure("make an execution context")
        return context

    def _set_shapes(self, context: Any, rows: int) -> None:
        for name in self._segment.network.inputs:
            if not context.set_input_shape(name, self._segment.ports[name].at(rows).shape):
                raise LOG.failure(f"give a plan {rows} tokens")

    def _execute(self, context: Any, batch: Batch, tensors: Tensors, stream: int) -> None:
        names = (*self._segment.network.inputs, *self._segment.network.outputs)
        with adapter.calling(batch, tensors):
            bound = all(context.set_tensor_address(name, tensors[name].data_ptr()) for name in names)
            if not bound or not context.execute_async_v3(stream):
                raise LOG.failure("run a plan")


def _refuse_capture(stream: int, rows: int) -> None:
    if device.is_capturing(stream):
        raise RankError(f"a TensorRT plan met {rows} tokens for the first time while a graph was being captured")


class Runner:
    """Runs one segment, through the plan for the batch's token count."""

    def __init__(self, segment: Segment, plans: Plans, where: torch.device) -> None:
        self._segment, self._plans, self._device = segment, plans, where
        self._by_profile: dict[Profile, Plan] = {}
        self._dynamic = [name for name in segment.network.inputs if segment.ports[name].dynamic]

    def __call__(self, batch: Batch, inputs: Tensors, branch: device.Branch | None = None) -> tuple[Tensor, ...]:
        """The outputs, then memory that must outlive the launch. With `branch`, the caller must join it."""
        tokens = len(inputs[self._dynamic[0]]) if self._dynamic else 1
        rows, stream = rounded(tokens), torch.cuda.current_stream().cuda_stream
        ports = {name: self._segment.ports[name] for name in self._segment.network.outputs}
        outputs = {name: port.at(rows).empty(self._device) for name, port in ports.items()}
        padded = {name: _with_room(inputs[name], rows) for name in self._dynamic}
        tensors, plan = {**inputs, **padded, **outputs}, self._plan(rows)
        if batch.launcher.compile_only:
            if not JUST_IN_TIME:  # these are the graphs' sizes, and plugin layers have kernels to compile
                (plan.enqueue if rows in plan.prepared else plan.prepare)(batch, tensors, rows, stream)
        else:
            if JUST_IN_TIME and rows not in plan.prepared:
                self._compile_up_to(batch, tensors, rows, stream)
            plan.enqueue(batch, tensors, rows, branch.fork(stream) if branch else stream)
        results = (outputs[name][:tokens] if port.dynamic else outputs[name] for name, port in ports.items())
        return *results, *padded.values()

    def _compile_up_to(self, batch: Batch, tensors: Tensors, most: int, stream: int) -> None:
        """A rank runs its largest batch as it starts, so that no step has to wait for the compiler."""
        _refuse_capture(stream, most)
        plans = {rows: self._plan(rows) for rows in ROUND_COUNTS if rows <= most}
        missing = {rows: plan for rows, plan in plans.items() if rows not in plan.prepared}
        with ThreadPoolExecutor(min(_COMPILERS, len(os.sched_getaffinity(0)))) as pool:
            list(pool.map(lambda rows: missing[rows].prepare(batch, tensors, rows, stream), missing))
        for plan in set(missing.values()):
            plan.save_kernels()

    def _plan(self, rows: int) -> Plan:
        profile = next(profile for profile in PROFILES if rows <= profile.most)
        if profile not in self._by_profile:
            self._by_profile[profile] = self._plans.get(self._segment, profile, self._device)
        return self._by_profile[profile]
