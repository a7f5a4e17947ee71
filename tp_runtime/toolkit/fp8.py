"""How a linear layer with `use_fp8` quantises its weights and its input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, get_args

import torch

from tp_plugins.errors import ConfigError
from tp_plugins.quantize import FP8, Dequantize
from tp_runtime.checkpoints.quantization import Quantization
from tp_runtime.models.layers.builder import GraphBuilder
from tp_runtime.options import Fp8Route
from tp_runtime.toolkit.weights import Weight
from tp_workers.weights.loaders import InputScale
from tp_workers.weights.matrices.fp8 import Fp8Matrix
from tp_workers.weights.matrices.reading import Named
from tp_workers.weights.sources import InlineTensor


@dataclass(frozen=True)
class Fp8Params:
    """Static scales, as multipliers. Without one, each row of the weight or each token gets a scale of its own."""

    weights_scaling_factor: float | Sequence[float] | None = None  # one for all modules, or one for each
    activation_scaling_factor: float | None = None
    route: Fp8Route = "auto"


class Fp8Quantization:
    """Checked `Fp8Params`. `name` differs between any two that give different weights or scales on the ranks."""

    def __init__(self, params: Fp8Params, weights: Sequence[Weight]) -> None:
        if params.route not in get_args(Fp8Route):
            raise ConfigError(f"route is one of {', '.join(get_args(Fp8Route))}, not {params.route!r:.40}")
        given = params.weights_scaling_factor
        each = given if isinstance(given, list | tuple) else [given] * len(weights)
        if len(each) != len(weights):
            raise ConfigError(
                f"weights_scaling_factor has {len(each)} values, but the layer has {len(weights)} weights"
            )
        self._scales = [_scale(scale, "weights_scaling_factor") for scale in each]
        self._input_scale = _scale(params.activation_scaling_factor, "activation_scaling_factor")
        for weight, scale in zip(weights, self._scales, strict=True):
            if weight.tensor.dtype == FP8 and not scale:
                raise ConfigError("a weight that is already in FP8 needs its weights_scaling_factor")
            if not weight.tensor.float().isfinite().all():
                raise ConfigError("a weight that holds NaN or infinity cannot be rounded to FP8")
        self._route = params.route
        self.takes_fp8 = self._input_scale is not None
        scales = *self._scales, self._input_scale
        self.name = "fp8" + "".join(f" {scale and scale.source.data.hex()}" for scale in scales)  # type: ignore[union-attr]

    def apply(self, builder: GraphBuilder, names: Sequence[str]) -> None:
        """Have the builder quantise the projections of these names."""
        scales = dict(zip(names, self._scales, strict=True))

        def matrix(name: str, shape: tuple[int, int]) -> Fp8Matrix:
            weight = Named(f"{name}.weight", builder.source(f"{name}.weight", shape))
            return Fp8Matrix(weight, scales[name], (0, 0), "static" if self.takes_fp8 else "token", self._input_scale)

        builder.quantization = Quantization(matrix, self._route)

    def widen(self, builder: GraphBuilder, x: str) -> str:
        """An input that arrives in FP8. Adapters read the result, which quantises back to the same codes."""
        assert self._input_scale
        return builder.add(Dequantize(builder.dtype), x=x, **builder.store(self.name, InputScale((self._input_scale,))))


def _scale(value: Any, what: str) -> Named | None:
    if value is None:
        return None
    number = value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
    if not isinstance(number, Real) or not 1e-30 < number < 1e30:  # type: ignore[operator]
        raise ConfigError(f"{what} must be a positive, finite number, not {value!r:.40}")
    return Named(what, InlineTensor.of(torch.tensor([float(number)])))
