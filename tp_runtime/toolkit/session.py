"""Ranks that run the toolkit's layers."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from tp_plugins.adapter_table import RANK_ALIGNMENT
from tp_plugins.errors import AdapterError, RankError
from tp_plugins.tensors import dtype_of
from tp_runtime.executor import Executor
from tp_runtime.executor.launchers import make_launcher
from tp_runtime.executor.lifetime import close_with
from tp_runtime.executor.transport import Wakeup
from tp_runtime.logger import log
from tp_runtime.options import Options
from tp_runtime.toolkit import checks
from tp_runtime.toolkit.layer import Layer
from tp_runtime.toolkit.linear import ColumnLinear, RowLinear
from tp_runtime.toolkit.pool import Allocation, LoraWeights, Module, Pool
from tp_runtime.toolkit.tracing import Trace, assemble
from tp_runtime.toolkit.weights import WeightFiles
from tp_workers.processes import Janitor
from tp_workers.protocol.toolkit_messages import Done, Free, Gain, Put, ToolkitCommand
from tp_workers.weights.sources import InlineTensor

Ask = Callable[[Sequence[ToolkitCommand]], list[Done]]


class Session:
    """One Ray actor for each rank. A layer's weights go to the ranks at its first use, and stay until `close`."""

    def __init__(
        self,
        tensor_parallel_size: int = 1,
        *,
        engine: str = "auto",
        share_gpus: bool = False,
        placement_timeout: float = 60.0,
    ) -> None:
        given = {"engine": engine, "share_gpus": share_gpus, "placement_timeout": placement_timeout}
        options = Options.parse({"tensor_parallel_size": tensor_parallel_size, **given})
        self._size, self._pool, self._lock = options.tensor_parallel_size, Pool(), threading.RLock()
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(contextlib.closing(Janitor())).folder
            self._files = WeightFiles(folder)
            device, self._ranks = self._launch(options, folder, stack)
            self._cleanup: Callable[[], None] | None = close_with(self, stack.pop_all())
        self.engine: str = device if options.engine == "auto" else options.engine
        log.info("Ready: %d ranks on the %s engine", self._size, self.engine)

    def run(self, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Call `forward` with a `Value` in place of each tensor argument, and run the layers that it calls.

        It returns a value or a tuple of them, and this returns them whole, as tensors on the CPU.
        """
        with self._lock:
            trace = self._trace()

            def traced(name: object, given: Any) -> Any:
                return trace.input(given, f"argument {name}") if isinstance(given, Tensor) else given

            result = forward(
                *(traced(index, given) for index, given in enumerate(arguments)),
                **{name: traced(name, given) for name, given in keywords.items()},
            )
            several = isinstance(result, tuple | list)
            values = list(result) if several else [result]
            for value in values:
                trace.form_of(value, "each result of the forward function")
            replies = self._ask([trace.command(rank, self.engine, values) for rank in range(self._size)])
        tensors = tuple(assemble(value, [reply.outputs for reply in replies]) for value in values)
        return tensors if several else tensors[0]

    def load_lora(
        self,
        layer: Layer,
        a: Tensor,
        b: Tensor,
        *,
        scale: float = 1.0,
        magnitude: Tensor | None = None,
        module: int = 0,
    ) -> LoraWeights:
        """Shard `a` [rank, in] and `b` [out, rank] for a module of a layer; stacked experts add a first dimension.

        With `magnitude` [out] it is DoRA, and the ranks work out the scale from the layer's weight.
        """
        with self._lock:
            trace = self._trace()
            place = _module(trace, layer, module)
            a, b = _factors(place, a, b, scale)
            stacked, rank, _ = a.shape
            if magnitude is not None:
                if not isinstance(layer, ColumnLinear | RowLinear) or stacked > 1:
                    raise AdapterError("a magnitude needs a linear layer and one pair of factors; see load_dora")
                magnitude = _vector(place, magnitude, "magnitude")
            pointers = (Pool.new_pointer(), Pool.new_pointer(), 0 if magnitude is None else Pool.new_pointer())
            commands, dtype, padding = [Put()] * self._size, dtype_of(place.dtype), -rank % RANK_ALIGNMENT
            for member, columns, rows in zip(place.group, place.columns, place.rows, strict=True):
                own = a[:, :, columns.slice], b[:, rows.slice]
                padded = functional.pad(own[0], (0, 0, 0, padding)), functional.pad(own[1], (0, padding))
                tensors = {pointer: InlineTensor.of(x.to(dtype)) for pointer, x in zip(pointers, padded, strict=False)}
                gain = None
                if magnitude is not None:
                    parts = map(InlineTensor.of, (own[0][0], own[1][0], magnitude[rows.slice]))
                    gain = Gain(pointers[2], layer._target(trace, member, module), *parts)  # type: ignore[attr-defined]
                commands[member] = Put(tensors, trace.needs(member), gain)
            self._ask(commands)
            for pointer, kind in zip(filter(None, pointers), ("A", "B", "DoRA scale"), strict=False):
                self._pool.allocations[pointer] = Allocation(kind, place.layout(kind), rank, stacked)  # type: ignore[arg-type]
        return LoraWeights(rank, pointers)

    def load_dora(self, layer: Layer, scale: Tensor, *, module: int = 0) -> int:
        """Shard a DoRA scale [out] that is already divided by the norm, and return its pointer."""
        with self._lock:
            place, pointer = _module(self._trace(), layer, module), Pool.new_pointer()
            scale, commands = _vector(place, scale, "scale"), [Put()] * self._size
            for member, rows in zip(place.group, place.rows, strict=True):
                commands[member] = Put({pointer: InlineTensor.of(scale[rows.slice])})
            self._ask(commands)
            self._pool.allocations[pointer] = Allocation("DoRA scale", place.layout("DoRA scale"))
        return pointer

    def free(self, *pointers: int) -> None:
        """Give back the tensors at these pointers. Null pointers are skipped."""
        with self._lock:
            given = {checks.integer(pointer, "a pointer", 0, error=AdapterError) for pointer in pointers} - {0}
            if unknown := given - set(self._pool.allocations):
                raise AdapterError(f"this session's pool does not own the pointer {min(unknown):#x}")
            self._ask([Free(tuple(given))] * self._size)
            for pointer in given:
                del self._pool.allocations[pointer]

    def close(self) -> None:
        with self._lock:
            cleanup, self._cleanup = self._cleanup, None
            if cleanup:
                cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _launch(self, options: Options, folder: Path, stack: contextlib.ExitStack) -> tuple[str, Ask]:
        launcher = stack.enter_context(contextlib.closing(make_launcher(options)))
        wakeup = stack.enter_context(contextlib.closing(Wakeup()))
        executor = stack.enter_context(contextlib.closing(Executor(launcher, self._size, folder, wakeup)))
        executor.launch()
        return launcher.device, functools.partial(executor.collective_rpc, kind=Done)

    def _trace(self) -> Trace:
        self._check_open()
        return Trace(self._size, self._pool, self._files)

    def _check_open(self) -> None:
        if not self._cleanup:
            raise RankError("this session is closed")

    def _ask(self, commands: Sequence[ToolkitCommand]) -> list[Done]:
        """After a failure or an interruption the ranks may be anywhere in a collective, so that ends the session."""
        self._check_open()
        try:
            return self._ranks(commands)
        except BaseException:
            self.close()
            raise


def _module(trace: Trace, layer: Layer, module: int) -> Module:
    if not isinstance(layer, Layer):
        raise AdapterError(f"expected a layer of the toolkit, not {type(layer).__name__}")
    modules = layer._modules(trace)
    if checks.integer(module, "module", 0, error=AdapterError) >= len(modules):
        raise AdapterError(f"there is no module {module}: the layer has {len(modules)}")
    return modules[module]


def _factors(place: Module, a: Tensor, b: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Both stacked and in float32, with the scale multiplied into B."""
    a, b = (checks.floats(x, name, (2, 3), AdapterError) for name, x in (("a", a), ("b", b)))
    *stack, rank, _ = a.shape
    expected = (*stack, rank, place.columns[-1].stop), (*stack, place.rows[-1].stop, rank)
    if (found := (tuple(a.shape), tuple(b.shape))) != expected:
        raise AdapterError(f"a and b have shapes {found}, but this module needs {expected}")
    if rank > place.max_rank:
        raise AdapterError(f"the adapter has rank {rank}, above the layer's max_lora_rank={place.max_rank}")
    if 4 * max(a.numel(), b.numel()) > checks.MAX_BYTES:
        raise AdapterError("a factor may have at most 2 GiB in float32")
    if not isinstance(scale, Real) or not math.isfinite(scale):
        raise AdapterError(f"scale must be a finite number, not {scale!r:.40}")
    a, b = a.float().reshape(-1, *a.shape[-2:]), b.float().reshape(-1, *b.shape[-2:]) * float(scale)
    if not all(torch.isfinite(x.to(dtype_of(place.dtype))).all() for x in (a, b)):
        raise AdapterError(f"a or scale * b has values that are not finite in {place.dtype}")
    return a, b


def _vector(place: Module, vector: Tensor, what: str) -> Tensor:
    vector = checks.floats(vector, what, (1,), AdapterError).float()
    if len(vector) != place.rows[-1].stop or not torch.isfinite(vector).all():
        raise AdapterError(f"{what} needs {place.rows[-1].stop} finite values, one an output; it has {len(vector)}")
    return vector
