"""Decides how each linear layer and the KV cache are stored."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tp_runtime.checkpoints import Checkpoint
from tp_runtime.options import Options
from tp_workers.matrices.fp8 import Fp8Matrix
from tp_workers.matrices.reading import Named
from tp_workers.matrices.w4a8 import Unrounded
from tp_workers.matrices.w4a8_files import AnyW4A8Matrix

Matrix = Fp8Matrix | AnyW4A8Matrix
Shape = tuple[int, int]

_AT_LOAD: dict[str, Callable[[Named, Shape], Matrix]] = {
    "fp8": lambda weight, shape: Fp8Matrix(weight),
    "w4a8": lambda weight, shape: Unrounded(shape, False, weight),
    "w4a8-g128": lambda weight, shape: Unrounded(shape, True, weight),
}


@dataclass(frozen=True)
class Quantization:
    """`matrix` describes a linear layer's weight, given the layer's name and shape. None means unquantised."""

    matrix: Callable[[str, Shape], Matrix | None] = lambda name, shape: None
    fp8_route: Literal["auto", "overlapped", "low-latency", "general", "dequantize"] = "auto"
    fp8_cache: bool = False

    @classmethod
    def of(cls, checkpoint: Checkpoint, options: Options) -> Quantization:
        def matrix(name: str, shape: Shape) -> Matrix | None:
            if options.quantization is None:
                return None
            weight = Named(f"{name}.weight", checkpoint.source(f"{name}.weight", shape))
            return _AT_LOAD[options.quantization](weight, shape)

        return cls(matrix, options.fp8_route, options.kv_cache_dtype == "fp8")
