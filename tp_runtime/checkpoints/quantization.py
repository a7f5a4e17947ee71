"""Decides how each linear layer and the KV cache are stored."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from tp_plugins.errors import ConfigError
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.checkpoints.formats.base import AT_LOAD, Matrix, Shape, Stored
from tp_runtime.checkpoints.formats.mxfp4 import Mxfp4, blocks_and_scales
from tp_runtime.options import Fp8Route, Options
from tp_workers.weights.matrices.reading import Named
from tp_workers.weights.sources import Source


@dataclass(frozen=True)
class Quantization:
    """`matrix` describes a linear layer's weight, given the layer's name and shape. None means unquantised."""

    matrix: Callable[[str, Shape], Matrix | None] = lambda name, shape: None
    fp8_route: Fp8Route = "auto"
    fp8_cache: bool = False
    mxfp4: Callable[[str, Shape], tuple[Source, Source]] | None = None  # an expert's codes and scales, in that format

    @classmethod
    def of(cls, checkpoint: Checkpoint, options: Options) -> Quantization:
        found = checkpoint.format
        scheme = found.quantization if found else options.quantization
        if options.quantization not in (None, scheme):
            raise ConfigError(f"quantization is {options.quantization}, but {checkpoint.folder} is already {scheme}")
        if options.fp8_route != "auto" and scheme != "fp8":
            raise ConfigError(f"fp8_route is {options.fp8_route}, but the model is not in FP8; set quantization to fp8")

        stored = None if checkpoint.tensors is None else Stored(checkpoint.folder, checkpoint.tensors)

        def matrix(name: str, shape: Shape) -> Matrix | None:
            if found and stored:
                return found.matrix(stored, name, shape, options.w4a8_layout)
            if scheme is None:
                return None
            weight = Named(f"{name}.weight", checkpoint.source(f"{name}.weight", shape))
            return found.dummy_matrix(name, weight, shape) if found else AT_LOAD[scheme](weight, shape)

        mxfp4 = functools.partial(blocks_and_scales, stored) if isinstance(found, Mxfp4) else None
        return cls(matrix, options.fp8_route, options.kv_cache_dtype == "fp8", mxfp4)
