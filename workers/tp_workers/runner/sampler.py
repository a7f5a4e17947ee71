"""Chooses tokens from whole rows of logits. Every rank gets the same answer, since the noise comes with the step."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from tp_plugins.contract import Tensors
from tp_plugins.tensors import to_device
from tp_workers.protocol.messages import SamplingMetadata


def choose(
    logits: Tensor, choices: Sequence[SamplingMetadata], previous: Tensor, draw: Callable[[Tensors], tuple[Tensor, ...]]
) -> Tensor:
    """An id for each row of float32 `logits`. `draw` runs the plugin `TopKTopPSample`."""
    device, width = logits.device, logits.shape[1]
    logits = _penalised(_biased(logits, choices), choices, previous)
    if any(choice.temperature for choice in choices):
        settings = [_settings(choice, width) for choice in choices]
        (ids,) = draw({"logits": logits, "settings": to_device(settings, torch.float64, device)})
    else:
        ids = logits.argmax(1)
    if any(choice.forced >= 0 for choice in choices):
        forced = to_device([choice.forced for choice in choices], torch.int64, device)
        ids = torch.where(forced >= 0, forced, ids)
    return ids


def _settings(choice: SamplingMetadata, width: int) -> tuple[float, ...]:
    if not choice.temperature:
        return 1, 1, 1, 0
    return max(choice.temperature, 1e-6), min(choice.top_k or width, width), choice.top_p, choice.noise


def _biased(logits: Tensor, choices: Sequence[SamplingMetadata]) -> Tensor:
    entries = [(row, *entry) for row, choice in enumerate(choices) for entry in choice.bias.items()]
    if not entries:
        return logits
    rows, ids, values = to_device(entries, torch.float64, logits.device).unbind(1)
    return logits.index_put((rows.long(), ids.long()), values.float(), accumulate=True)


def _penalised(logits: Tensor, choices: Sequence[SamplingMetadata], previous: Tensor) -> Tensor:
    penalised = {row: choice.penalties for row, choice in enumerate(choices) if choice.penalties}
    if not penalised:
        return logits
    device, each = logits.device, list(penalised.values())
    history = [
        np.stack([np.full(len(one.tokens), index), one.tokens, np.arange(len(one.tokens)) >= one.num_prompt_tokens])
        for index, one in enumerate(each)
    ]
    index, ids, generated = to_device(np.concatenate(history, axis=1), torch.int64, device)
    ids = torch.where(ids < 0, previous[(-1 - ids).clamp(min=0)], ids)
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
