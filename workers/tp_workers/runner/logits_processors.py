"""Changes whole rows of float32 logits before they are sampled."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from tp_plugins.tensors import to_device
from tp_workers.protocol.sampling_messages import SamplingMetadata

MIN_TEMPERATURE = 1e-6
_CUMSUM = functools.partial(torch.cumsum, dim=1)


def apply_logit_bias(logits: Tensor, metadata: Sequence[SamplingMetadata]) -> Tensor:
    """An id past the LM head's, as a tokenizer's end token may be, is never sampled anyway."""
    entries = [(row, *entry) for row, one in enumerate(metadata) for entry in one.logit_bias.items()]
    entries = [entry for entry in entries if entry[1] < logits.shape[1]]
    if not entries:
        return logits
    rows, ids, values = to_device(entries, torch.float64, logits.device).unbind(1)
    return logits.index_put((rows.long(), ids.long()), values.float(), accumulate=True)


def apply_penalties(logits: Tensor, metadata: Sequence[SamplingMetadata], prev_sampled_token_ids: Tensor) -> Tensor:
    penalised = {row: one.penalties for row, one in enumerate(metadata) if one.penalties}
    if not penalised:
        return logits
    device, each = logits.device, list(penalised.values())
    history = [
        np.stack([np.full(len(one.tokens), index), one.tokens, np.arange(len(one.tokens)) >= one.num_prompt_tokens])
        for index, one in enumerate(each)
    ]
    index, ids, generated = to_device(np.concatenate(history, axis=1), torch.int64, device)
    ids = torch.where(ids < 0, prev_sampled_token_ids[(-1 - ids).clamp(min=0)], ids)
    counts = torch.zeros(2, len(each), logits.shape[1], device=device)
    counts.index_put_((generated, index, ids), torch.ones_like(ids, dtype=torch.float32), accumulate=True)
    settings = to_device([(one.presence, one.frequency, one.repetition) for one in each], torch.float32, device)
    presence, frequency, repetition = settings.split(1, dim=1)
    rows = to_device(list(penalised), torch.int64, device)
    changed = logits[rows]
    changed = torch.where(
        counts.sum(0) > 0, torch.where(changed > 0, changed / repetition, changed * repetition), changed
    )
    return logits.index_put((rows,), changed - presence * (counts[1] > 0) - frequency * counts[1])


def processed_logits(
    logits: Tensor, metadata: Sequence[SamplingMetadata], bitmasks: Tensor | None, token_ids: Tensor,
    cumsum: Callable[[Tensor], Tensor] = _CUMSUM,
) -> Tensor:  # fmt: skip
    """The logits from which `TopKTopPSample` drew `token_ids`. A greedy row has no temperature and no cut.

    Row 0 of `bitmasks` allows everything, and the step's own follow it.
    """
    device, width = logits.device, logits.shape[1]
    if bitmasks is not None:
        words = bitmasks[to_device([1 + one.bitmask for one in metadata], torch.int64, device)]
        bits = words[:, :, None] >> torch.arange(32, dtype=torch.int32, device=device) & 1
        logits = logits.masked_fill(bits.flatten(1)[:, :width] == 0, -torch.inf)
    uncut = width, 1.0, 0.0
    cuts = [(min(one.top_k or width, width), one.top_p, one.min_p) if one.temperature else uncut for one in metadata]
    temperatures = [[max(one.temperature or 1, MIN_TEMPERATURE)] for one in metadata]
    logits = logits / to_device(temperatures, torch.float32, device)
    if any(cut != uncut for cut in cuts):
        kept = _kept(logits, cumsum, *to_device(cuts, torch.float32, device).split(1, dim=1))
        # The kernel rounds differently, so it may have drawn a token from the very edge of the cut.
        logits.masked_fill_(~kept.scatter_(1, token_ids[:, None], True), -torch.inf)
    return logits


def _kept(logits: Tensor, cumsum: Callable[[Tensor], Tensor], top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    ordered, order = logits.sort(dim=1, descending=True, stable=True)
    kept = torch.arange(logits.shape[1], device=logits.device) < top_k
    weights = (ordered - ordered[:, :1]).exp_().mul_(kept)
    running = cumsum(weights)
    kept &= ((running - weights < top_p * running[:, -1:]) | (top_p == 1)) & (weights >= min_p)
    return torch.empty_like(kept).scatter_(1, order, kept)
