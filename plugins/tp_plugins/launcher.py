"""The one place where Triton kernels are launched."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import dataclass, field, fields
from typing import Any

import torch

MULTIPROCESSORS = 132  # the SMs of an H100, for which the kernels are tuned


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


@dataclass(frozen=True)
class Launcher:
    """Launches kernels, passing each the constant `PDL`.

    With programmatic dependent launch (PDL; Hopper and later) a kernel starts while its predecessor still runs. It
    may read weights and the batch at once, but must call `wait` before it touches an activation.
    """

    pdl: bool = False
    roomy: bool = True  # whether a thread block may have 227 KB of shared memory; if not, kernels keep to 99 KB
    multiprocessors: int = MULTIPROCESSORS
    compile_only: bool = False
    fp_fusion: bool = True  # of multiplies with adds, which from 3.10 on Triton does only on request

    @classmethod
    def for_device(cls, device: torch.device) -> Launcher:
        if device.type != "cuda":
            return cls()
        card = torch.cuda.get_device_properties(device)
        return cls(pdl=card.major >= 9, roomy=card.major in (9, 10), multiprocessors=card.multi_processor_count)

    def __call__(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        if 0 in grid:
            return
        constants |= {"PDL": self.pdl, "enable_fp_fusion": self.fp_fusion}
        if self.pdl:
            constants["launch_pdl"] = True
        if self.compile_only:
            kernel.warmup(*arguments, grid=grid, **constants)
        else:
            kernel[grid](*arguments, **constants)

    def settings(self) -> dict[str, Any]:
        """With which to make another kind of launcher for the same card."""
        return {setting.name: getattr(self, setting.name) for setting in fields(Launcher)}

    def beside_gemm(self) -> Launcher:
        """For a kernel that does not read the output of the GEMM before it, and so may run at the same time."""
        return self


@dataclass(frozen=True)
class Compiler(Launcher):
    """Asks for each variant of a kernel once. While one compiles, Triton is slow to see that it has been asked for."""

    _seen: set[tuple[Any, ...]] = field(default_factory=set)

    def __call__(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        variant = id(kernel), self.pdl, *map(_specialisation, kernel.params, arguments), *constants.items()
        if 0 not in grid and variant not in self._seen:
            self._seen.add(variant)
            super().__call__(kernel, grid, *arguments, **constants)


def _specialisation(parameter: Any, value: Any) -> Any:
    """At least as much of an argument as Triton's choice of variant depends on."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.data_ptr() % 16
    if hasattr(value, "block_shape"):  # a tensor descriptor
        return value.base.dtype, *value.block_shape
    return None if parameter.do_not_specialize else value if isinstance(value, Hashable) else object()
