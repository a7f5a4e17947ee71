"""Quantising activations to 8 bits. Every scale is a multiplier: real = code * scale."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from tp_plugins.activation import ActAndMul, Activation
from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Plugin, Specs, Tensors, TensorSpec

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
GROUP = 128  # inputs that share a scale in grouped schemes; every quantised operand is padded to a multiple
SMALLEST_MAXIMUM = 1e-6  # keeps the scale of an all-zero row positive


def padded_depth(offset: int, features: int) -> int:
    """The width of the whole groups that cover `features` inputs which start `offset` into a group."""
    return -(-(offset + features) // GROUP) * GROUP


def to_fp8(values: Tensor) -> Tensor:
    """Round to nearest, saturating."""
    return values.clamp(-FP8_MAX, FP8_MAX).to(FP8)


class Quantize(Plugin, frozen=True):
    """`x` [tokens, K] -> codes [tokens, padded K], float32 scales [tokens, groups] and, for int8, sums [tokens].

    A token has one scale, from its largest magnitude, or with `grouped` one for each GROUP inputs. The input
    `input_scale` [1] fixes the scale in advance. The codes start at column `offset`, with zeros on both sides, so that
    a shard stays on the whole tensor's grid of groups. A sum is that of the token's quantised values. With
    `gated`, `x` is [tokens, 2 K], gate then up, and that activation of gate, times up, is what is quantised.
    """

    kind: Literal["fp8", "int8"]
    grouped: bool = False
    offset: int = 0
    gated: Activation | None = None

    @property
    def roles(self) -> tuple[str, ...]:
        """What a GEMM calls the outputs."""
        return ("x", "act_scales", "act_sums") if self.kind == "int8" else ("x", "act_scales")

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        tokens, width = inputs["x"].shape
        depth = padded_depth(self.offset, width // 2 if self.gated else width)
        return (
            TensorSpec((tokens, depth), FP8 if self.kind == "fp8" else torch.int8),
            TensorSpec((tokens, depth // GROUP if self.grouped else 1), torch.float32),
            TensorSpec((tokens,), torch.float32),
        )[: len(self.roles)]

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        x = (ActAndMul(self.gated).reference(batch, {"y": inputs["x"]})[0] if self.gated else inputs["x"]).float()
        depth = padded_depth(self.offset, x.shape[1])
        x = functional.pad(x, (self.offset, depth - self.offset - x.shape[1]))
        x = x.unflatten(1, (-1, GROUP if self.grouped else depth))
        if "input_scale" in inputs:
            scales = inputs["input_scale"].repeat(x.shape[:2])
        else:
            scales = x.abs().amax(2).clamp(min=SMALLEST_MAXIMUM) * (1 / (FP8_MAX if self.kind == "fp8" else 127))
        steps = (x * scales.reciprocal()[..., None]).flatten(1)
        if self.kind == "fp8":
            return to_fp8(steps), scales
        codes = steps.round().clamp(-127, 127)
        return codes.to(torch.int8), scales, codes.sum(1) * scales[:, 0]

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.quantize.kernels import quantize

        quantize(batch, self, inputs, outputs)


class Dequantize(Plugin, frozen=True):
    """FP8 `x` [tokens, K] and `input_scale` [1] -> x * input_scale in `dtype`, for adapters to read.

    Quantising the result with the same scale gives back the same codes.
    """

    dtype: str

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        return (TensorSpec(inputs["x"].shape, getattr(torch, self.dtype)),)

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        return ((inputs["x"].float() * inputs["input_scale"]).to(getattr(torch, self.dtype)),)

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.quantize.kernels import dequantize

        dequantize(batch, inputs["x"], inputs["input_scale"], outputs[0])
