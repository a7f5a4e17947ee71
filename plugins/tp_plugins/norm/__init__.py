"""RMSNorm, with the residual connection before it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Plugin, Specs, Tensors, TensorSpec
from tp_plugins.quantize import Quantize


def normalize(x: Tensor, eps: float, mean_square: Tensor | None = None) -> Tensor:
    """x over the root mean square of its last axis, in at least float32."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return wide * torch.rsqrt((wide.square().mean(-1, keepdim=True) if mean_square is None else mean_square) + eps)


def rms_norm(
    batch: ForwardBatch, x: Tensor, weight: Tensor, module: int, eps: float, offset: float = 0.0,
    mean_square: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """normalize(x [tokens, ...]) * (offset + weight), with each adapter's own weight where it saved one."""
    unit = normalize(x, eps, mean_square)
    if not offset:  # as transformers rounds; a small weight would not survive the offset in 16 bits
        unit = unit.to(x.dtype)
    result = unit * (offset + weight.to(unit.dtype))
    for span in batch.sequences.spans():
        saved = batch.adapters.get(span.adapter_slot, module).weight
        if saved is not None:
            result[span.rows] = unit[span.rows] * (offset + saved.to(unit.dtype))
    return result.to(x.dtype)


class RmsNorm(Plugin, frozen=True):
    """Everything between two sublayers: `x` [tokens, N] -> norm(h) * (offset + `weight`), and h.

    h is (`residual` + scale * post_norm(`x` + `bias`)) * `layer_scale` [1]. Every input but `x` is optional. The
    post-norm has the weight `post_weight` and is module `post_module`. Without `weight`, both results are h.

    The norms take each of `groups` equal runs of a row by itself, with the same weights. With `quantize`, that
    plugin's outputs for the first result follow.
    """

    module: int
    eps: float
    quantize: Quantize | None = None
    offset: float = 0.0
    post_module: int = 0
    scale: float = 1.0
    groups: int = 1
    deferrable: bool = False  # the type has the range for a GEMM on h itself, which float16 has not

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        return inputs["x"], inputs["x"], *(self.quantize.outputs(inputs) if self.quantize else ())

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        def norm(x: Tensor, role: str, module: int) -> Tensor:
            if role not in inputs:
                return x
            return rms_norm(
                batch, x.unflatten(1, (self.groups, -1)), inputs[role], module, self.eps, self.offset
            ).flatten(1)

        h = inputs["x"] + inputs["bias"] if "bias" in inputs else inputs["x"]
        h = norm(h, "post_weight", self.post_module) * self.scale
        if "residual" in inputs:
            h = h + inputs["residual"]
        if "layer_scale" in inputs:
            h = h * inputs["layer_scale"]
        normed = norm(h, "weight", self.module)
        return normed, h, *(self.quantize.reference(batch, {**inputs, "x": normed}) if self.quantize else ())

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.norm.kernels import add_norm

        add_norm(batch, self, inputs, outputs)


class MeanSquares(Plugin, frozen=True):
    """`x` [tokens, N] -> float32 [tokens, 2]: the sums of squares of its first two runs of columns, over `counts`.

    They are a rank's terms of the mean squares of q and k, for a norm over heads that lie on several ranks.
    """

    widths: tuple[int, int]
    counts: tuple[int, int]

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        return (TensorSpec((inputs["x"].shape[0], 2), torch.float32),)

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        runs = inputs["x"][:, : sum(self.widths)].float().split(list(self.widths), dim=1)
        return (torch.stack([run.square().sum(1) / count for run, count in zip(runs, self.counts, strict=True)], 1),)

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.norm.kernels import mean_squares

        mean_squares(batch, self, inputs["x"], outputs[0])
