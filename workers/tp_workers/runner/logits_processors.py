"""Changes whole rows of float32 logits before they are sampled."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tp_plugins.tensors import to_device
from tp_workers.protocol.sampling_messages import SamplingMetadata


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
