"""Loads plans and enqueues them on a rank's tensors."""

from __future__ import annotations

import bisect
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
    """The plans that this process has loaded."""

    def __init__(self) -> None:
        self.store = Store()
        self.prebuilt: dict[str, bytes] = {}  # from an engine folder
        self._loaded: dict[str, Plan] = {}
        self._runtime: Any = None

    def get(self, segment: Segment, profile: Profile) -> Plan:
        key = segment.key(profile)
        if key not in self._loaded:
            self._loaded[key] = Plan(segment, self._engine(key, segment, profile), self.store, f"{key}.kernels")
        return self._loaded[key]

    def _engine(self, key: str, segment: Segment, profile: Profile) -> Any:
        adapter.register()
        self._runtime = self._runtime or trt.Runtime(LOG)
        data = self.prebuilt.pop(key, None) or self.store.get(f"{key}.plan")
        engine = data and self._runtime.deserialize_cuda_engine(data)
        if not engine:
            data = build_plan(segment, profile)
            if not (engine := self._runtime.deserialize_cuda_engine(data)):
                raise LOG.failure(f"load a plan on {device.card()}")
            self.store.put(f"{key}.plan", data)
        return engine


class Plan:
    """A loaded plan. Layers of one shape take turns in it, each with its own addresses.

    A CUDA graph depends on the state of the execution context that it was captured from. So each token count that a
    graph may use has a context of its own, whose shapes never change.
    """

    def __init__(self, segment: Segment, engine: Any, store: Store, kernels: str) -> None:
        self._segment, self._engine, self._store, self._kernels = segment, engine, store, kernels
        self._contexts: dict[int | None, Any] = {}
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

    def enqueue(self, batch: Batch, tensors: Tensors, rows: int, stream: int) -> Tensor:
        """`tensors` has the inputs and outputs by name. Returns the scratch memory, which the plan is still using."""
        new = rows not in self._contexts and (JUST_IN_TIME or batch.launcher.compile_only)
        if new and device.is_capturing(stream):
            raise RankError(f"a TensorRT plan met {rows} tokens for the first time while a graph was being captured")
        owner = rows if new or rows in self._contexts else None
        context = self._contexts.get(owner) or self._contexts.setdefault(owner, self._context())
        network, ports = self._segment.network, self._segment.ports
        if new or owner is None:
            for name in network.inputs:
                context.set_input_shape(name, ports[name].at(rows).shape)
        for name in (*network.inputs, *network.outputs):
            context.set_tensor_address(name, tensors[name].data_ptr())
        size = context.update_device_memory_size_for_shapes()
        scratch = torch.empty(size, dtype=torch.uint8, device=batch.tokens.device)
        context.set_device_memory(scratch.data_ptr(), size)
        with adapter.calling(batch, tensors):
            if not context.execute_async_v3(stream):
                raise LOG.failure(f"run a plan on {rows} tokens")
        if new and JUST_IN_TIME:
            self._store.put(self._kernels, bytes(self._cache.serialize()))
        return scratch

    def _context(self) -> Any:
        if (context := self._engine.create_execution_context(self._config)) is None:
            raise LOG.failure("make an execution context")
        return context


class Runner:
    """Runs one segment, through the plan for the batch's token count."""

    def __init__(self, segment: Segment, plans: Plans) -> None:
        self._segment, self._plans = segment, plans
        self._by_profile: dict[Profile, Plan] = {}
        self._dynamic = [name for name in segment.network.inputs if segment.ports[name].dynamic]

    def __call__(self, batch: Batch, inputs: Tensors) -> tuple[Tensor, ...]:
        """The outputs, then memory that must outlive the launch."""
        segment, where = self._segment, batch.tokens.device
        tokens = len(inputs[self._dynamic[0]]) if self._dynamic else 1
        rows = rounded(tokens)
        ports = {name: segment.ports[name] for name in segment.network.outputs}
        outputs = {name: port.at(rows).empty(where) for name, port in ports.items()}
        tensors = {**inputs, **{name: _with_room(inputs[name], rows) for name in self._dynamic}, **outputs}
        scratch = self._plan(rows).enqueue(batch, tensors, rows, torch.cuda.current_stream().cuda_stream)
        return *(outputs[name][:tokens] if port.dynamic else outputs[name] for name, port in ports.items()), scratch

    def _plan(self, rows: int) -> Plan:
        profile = next(profile for profile in PROFILES if rows <= profile.most)
        if profile not in self._by_profile:
            self._by_profile[profile] = self._plans.get(self._segment, profile)
        return self._by_profile[profile]
