"""Sampling a token, with temperature, top-k, top-p, min-p and a grammar's bitmask."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Plugin, Specs, Tensors, TensorSpec


class TopKTopPSample(Plugin, frozen=True):
    """Float32 `logits` [rows, V] and float64 `settings` [rows, 6] -> int64 ids [rows].

    A row's settings are its temperature (above 0), top_k (1 to V), top_p, noise in [0, 1), min_p, and its row of the
    optional int32 `bitmasks` [n, ceil(V / 32)], whose set bits are the ids that it may take. Where equal logits
    straddle a threshold, the lower ids stay. The token is the inverse CDF of what is left at the noise, in the order of
    the ids, so it depends on nothing but its row.
    """

    def outputs(self, inputs: Specs) -> tuple[TensorSpec, ...]:
        return (TensorSpec(inputs["logits"].shape[:1], torch.int64),)

    def reference(self, batch: ForwardBatch, inputs: Tensors) -> tuple[Tensor, ...]:
        logits, width = inputs["logits"], inputs["logits"].shape[1]
        temperature, top_k, top_p, noise, min_p, bitmask = inputs["settings"].split(1, dim=1)
        if "bitmasks" in inputs:
            ids = torch.arange(width, device=logits.device)
            words = inputs["bitmasks"][bitmask[:, 0].long()][:, ids // 32]
            logits = logits.masked_fill(words >> ids % 32 & 1 == 0, -torch.inf)
        weights = ((logits - logits.amax(1, keepdim=True)) / temperature).exp()
        if (top_k < width).any() or (top_p < 1).any():
            order = logits.argsort(dim=1, descending=True, stable=True)
            kept = weights.gather(1, order) * (torch.arange(width, device=logits.device) < top_k)
            running = kept.cumsum(1)
            kept *= (running - kept < top_p * running[:, -1:]) | (top_p == 1)
            weights = weights.scatter(1, order, kept)
        running = (weights * (weights >= min_p)).cumsum(1)
        return (torch.searchsorted(running, noise * running[:, -1:], right=True)[:, 0].clamp(max=width - 1),)

    def launch(self, batch: ForwardBatch, inputs: Tensors, outputs: Sequence[Tensor], workspace: Tensor) -> None:
        from tp_plugins.sampling.kernels import sample

        sample(batch, inputs["logits"], inputs["settings"], inputs.get("bitmasks"), outputs[0])
