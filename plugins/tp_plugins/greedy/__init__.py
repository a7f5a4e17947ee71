"""The likeliest token and its log-probability, from logits that stay on their ranks."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Plugin, Specs, Tensors, TensorSpec


class PartialArgmax(Plugin, frozen=True):
    """`logits` [rows, V], of ids `first_id` onward -> float32 [rows, parts, 3].

    For each part of the columns: the largest logit, its id and the sum of exp(logit - largest).
    """

    first_id: int
    parts: int

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        return (TensorSpec((inputs["logits"].shape[0], self.parts, 3), torch.float32),)

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        logits = inputs["logits"].float()
        span = -(-logits.shape[1] // self.parts)
        padded = torch.nn.functional.pad(logits, (0, span * self.parts - logits.shape[1]), value=-1e30)
        parts = padded.unflatten(1, (self.parts, span))
        top, index = parts.max(2)
        ids = index + self.first_id + span * torch.arange(self.parts, device=logits.device)
        return (torch.stack([top, ids.float(), (parts - top[..., None]).exp().sum(2)], dim=2),)

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.greedy.kernels import partial_argmax

        partial_argmax(batch, inputs["logits"], outputs[0], self.first_id)


class ArgmaxReduce(Plugin, frozen=True):
    """`summaries` [ranks, rows, parts, 3] -> int32 ids [rows] and float32 log-probabilities [rows].

    The lowest id wins a tie.
    """

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        rows = inputs["summaries"].shape[1]
        return TensorSpec((rows,), torch.int32), TensorSpec((rows,), torch.float32)

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        tops, ids, sums = inputs["summaries"].transpose(0, 1).flatten(1, 2).unbind(2)
        top, index = tops.max(1, keepdim=True)
        return ids.gather(1, index)[:, 0].int(), -(sums * (tops - top).exp()).sum(1).log()

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.greedy.kernels import argmax_reduce

        argmax_reduce(batch, inputs["summaries"], *outputs)
