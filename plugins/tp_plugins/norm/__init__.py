"""RMSNorm, with the residual connection before it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Plugin, Specs, Tensors, TensorSpec
from tp_plugins.quantize import Quantize


def rms_norm(batch: ForwardBatch, x: Tensor, weight: Tensor, module: int, eps: float) -> Tensor:
    """Normalise the last axis of x [tokens, ...], with each adapter's own weight where it saved one."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    unit = (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)
    result = unit * weight
    for span in batch.sequences.spans():
        saved = batch.adapters.get(span.adapter_slot, module).weight
        if saved is not None:
            result[span.rows] = unit[span.rows] * saved
    return result


class RmsNorm(Plugin, frozen=True):
    """`x` [tokens, N], `weight` [N], optional `bias` [N] and `residual` -> norm(h) * weight and h.

    h is x + bias + residual. With `quantize`, that plugin's outputs for the first result follow.
    """

    module: int
    eps: float
    quantize: Quantize | None = None

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        return inputs["x"], inputs["x"], *(self.quantize.outputs(inputs) if self.quantize else ())

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        h = inputs["x"]
        for role in ("bias", "residual"):
            if role in inputs:
                h = h + inputs[role]
        normed = rms_norm(batch, h, inputs["weight"], self.module, self.eps)
        return normed, h, *(self.quantize.reference(batch, {**inputs, "x": normed}) if self.quantize else ())

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.norm.kernels import add_norm

        add_norm(batch, self, inputs, outputs)
