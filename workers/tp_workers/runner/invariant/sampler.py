"""Logits and log-probabilities that do not depend on the other rows of a step.

PyTorch orders a row's sums by the tensor's shape and the row's address, and breaks ties as it likes. So sums are made
in integers, where order does not matter, and ties go to the lower id.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tp_plugins.adapter_table import ModuleWeights
from tp_plugins.invariant.metadata import InvariantMetadataBuilder
from tp_workers.protocol.sampling_messages import SamplingMetadata
from tp_workers.runner.lm_head import LMHead, RowLogits
from tp_workers.runner.logits_processors import apply_logit_bias, apply_penalties, processed_logits
from tp_workers.runner.sampler import Sampler, _to_host, _TopLogprobs

_ONE = 2.0**42  # in fixed point, so that 2 million weights of up to 1 fit an int64


class InvariantLMHead(LMHead):
    _metadata_builder_type = InvariantMetadataBuilder

    def _own_logits(self, weights: ModuleWeights, rows: list[int], hidden: Tensor, base: Tensor) -> RowLogits:
        """A row at a time, since these GEMMs are PyTorch's."""
        alone = [LMHead._own_logits(self, weights, [row], hidden, base) for row in rows]
        return RowLogits(rows, torch.cat([one.values for one in alone]), alone[0].widths)


class InvariantSampler(Sampler):
    def _sample(
        self, logits: RowLogits, first_row: int, metadata: Sequence[SamplingMetadata], bitmasks: Sequence[bytes],
        result: Sequence[Tensor], own_head: bool,
    ) -> list[_TopLogprobs]:  # fmt: skip
        """No choice of a formula or a kernel here depends on what other rows ask for."""
        whole, index = self._communicator.join_columns(logits.values, logits.widths).float(), self._index(logits.rows)
        changed = apply_penalties(apply_logit_bias(whole, metadata), metadata, self._prev_sampled_token_ids)
        masks = self._stacked(bitmasks, whole.shape[1])
        token_ids = self._choose(changed, metadata, masks)
        if self._processed:
            logprobs = log_softmax(processed_logits(changed, metadata, masks if bitmasks else None, token_ids, cumsum))
        elif own_head:
            logprobs = log_softmax(whole)
        else:  # from the likeliest token's, so that a token scores the same whether it was greedy, sampled or given
            logprobs = (whole - whole.amax(1, keepdim=True)).add_(result[1][index, None])
        del changed
        result[0][index], result[1][index] = token_ids.int(), logprobs.gather(1, token_ids[:, None])[:, 0]
        counts = {first_row + row: one.num_top_logprobs for row, one in zip(logits.rows, metadata, strict=True)}
        if not any(counts.values()):
            return []
        top = top_ids(logprobs, min(max(counts.values()), whole.shape[1]))
        return [_TopLogprobs(counts, _to_host(top), _to_host(logprobs.gather(1, top)))]


def log_softmax(logits: Tensor) -> Tensor:
    shifted = logits - logits.amax(1, keepdim=True)
    total = shifted.exp().mul_(_ONE).long().sum(1, keepdim=True)
    return shifted.sub_((total.double() / _ONE).log().float())


def cumsum(weights: Tensor) -> Tensor:
    """Along each row, of weights from 0 to 1."""
    return (weights * _ONE).long().cumsum_(1).float().div_(_ONE)


def top_ids(values: Tensor, count: int) -> Tensor:
    """Of each row's largest float32 values, in falling order."""
    bits = values.view(torch.int32)
    keys = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits).long().mul_(1 << 32)  # which order as the floats do
    return keys.sub_(torch.arange(values.shape[1], device=values.device)).topk(count, dim=1).indices
