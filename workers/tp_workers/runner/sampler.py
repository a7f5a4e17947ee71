"""From logits to token ids. Every rank samples, and all get the same ids, since the noise comes with the step."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tp_plugins.batch import ForwardBatch
from tp_plugins.contract import Plugin
from tp_plugins.greedy import ArgmaxReduce, PartialArgmax
from tp_plugins.sampling import TopKTopPSample
from tp_plugins.tensors import to_device
from tp_workers.distributed import Communicator
from tp_workers.protocol.sampling_messages import ModelRunnerOutput, SamplingMetadata
from tp_workers.runner.lm_head import Logits, RowLogits
from tp_workers.runner.logits_processors import MIN_TEMPERATURE, apply_logit_bias, apply_penalties, processed_logits
from tp_workers.weights.sources import Range

_ARGMAX_COLUMNS = 4096  # logits in one partial result of the greedy path


@dataclass(frozen=True)
class _TopLogprobs:
    counts: dict[int, int]  # by row of the step
    token_ids: Tensor
    logprobs: Tensor


@dataclass(frozen=True)
class SamplerOutput:
    """A step's result on its way to the host."""

    token_ids: Tensor
    logprobs: Tensor
    top_logprobs: list[_TopLogprobs]
    copied: torch.cuda.Event | None

    def wait_for_token_ids(self) -> list[int]:
        if self.copied:
            self.copied.synchronize()
        return self.token_ids.tolist()

    def read(self) -> ModelRunnerOutput:
        """Waits for the GPU."""
        token_ids = self.wait_for_token_ids()
        top_logprobs = {
            row: {token: value for token, value in zip(top_ids[:count], logprobs, strict=False) if value != -math.inf}
            for part in self.top_logprobs
            for (row, count), top_ids, logprobs in zip(
                part.counts.items(), part.token_ids.tolist(), part.logprobs.tolist(), strict=True
            )
            if count
        }
        return ModelRunnerOutput(token_ids, self.logprobs.tolist(), top_logprobs)


class Sampler:
    """Greedy rows need no all-gather of the logits: the ranks exchange only partial maxima and sums.

    The ids are left in `prev_sampled_token_ids`, where the next step's embedding finds them. With `processed`,
    log-probabilities are those of the distribution that was sampled, and not the model's own.
    """

    def __init__(
        self, batch: ForwardBatch, prev_sampled_token_ids: Tensor, communicator: Communicator,
        vocabulary: Sequence[Range], rank: int, processed: bool = False,
    ) -> None:  # fmt: skip
        self._batch, self._prev_sampled_token_ids, self._communicator = batch, prev_sampled_token_ids, communicator
        self._device, self._processed = prev_sampled_token_ids.device, processed
        self.partial_argmax = PartialArgmax(vocabulary[rank].start, -(-max(map(len, vocabulary)) // _ARGMAX_COLUMNS))

    def __call__(
        self, chunks: Iterable[Logits], metadata: Mapping[int, SamplingMetadata], bitmasks: Sequence[bytes] = ()
    ) -> SamplerOutput:
        """A row with no metadata is greedy."""
        token_ids, logprobs, top_logprobs = [], [], []
        for logits in chunks:
            result = logits.greedy or self.greedy(logits.values)
            first, count = logits.first_row, len(logits.values)
            wanted = {row - first: one for row, one in metadata.items() if first <= row < first + count}
            for own in logits.own:
                theirs = {row: wanted.pop(row, SamplingMetadata()) for row in own.rows}
                top_logprobs += self._sample(own, first, list(theirs.values()), bitmasks, result, own_head=True)
            if wanted:
                rows = list(wanted)
                values = logits.values if rows == list(range(count)) else logits.values[self._index(rows)]
                chosen = RowLogits(rows, values, logits.widths)
                top_logprobs += self._sample(chosen, first, list(wanted.values()), bitmasks, result, own_head=False)
            token_ids.append(result[0])
            logprobs.append(result[1])
        all_ids, all_logprobs = self._joined(token_ids), self._joined(logprobs)
        self._prev_sampled_token_ids[: len(all_ids)] = all_ids[: len(self._prev_sampled_token_ids)]
        on_host = _to_host(all_ids), _to_host(all_logprobs)
        copied = torch.cuda.current_stream().record_event() if self._device.type == "cuda" else None
        return SamplerOutput(*on_host, top_logprobs, copied)

    def greedy(self, logits: Tensor) -> tuple[Tensor, ...]:
        """Each row's likeliest id and its log-probability."""
        (partials,) = self._run(self.partial_argmax, logits=logits)
        return self._run(ArgmaxReduce(), summaries=self._communicator.all_gather(partials))

    def _sample(
        self, logits: RowLogits, first_row: int, metadata: Sequence[SamplingMetadata], bitmasks: Sequence[bytes],
        result: Sequence[Tensor], own_head: bool,
    ) -> list[_TopLogprobs]:  # fmt: skip
        """Overwrite some rows of the greedy `result`, which came from these logits unless `own_head`."""
        whole = self._communicator.join_columns(logits.values, logits.widths).float()
        index = slice(None) if logits.rows == list(range(len(result[0]))) else self._index(logits.rows)
        changed = apply_penalties(apply_logit_bias(whole, metadata), metadata, self._prev_sampled_token_ids)
        masks = self._stacked(bitmasks, whole.shape[1]) if bitmasks else None
        token_ids = self._choose(changed, metadata, masks)
        logprobs = processed_logits(changed, metadata, masks, token_ids).log_softmax(1) if self._processed else None
        del changed
        counts = {first_row + row: one.num_top_logprobs for row, one in zip(logits.rows, metadata, strict=True)}
        if logprobs is None and (own_head or any(counts.values())):
            logprobs = whole.log_softmax(1)
        if logprobs is not None:
            result[1][index] = logprobs.gather(1, token_ids[:, None])[:, 0]
        else:  # the likeliest token's log-probability gives any other's, with no further pass over the logits
            pair = whole.gather(1, torch.stack([token_ids, result[0][index].long().clamp(0, whole.shape[1] - 1)], 1))
            result[1][index] += pair[:, 0] - pair[:, 1]
        result[0][index] = token_ids.int()
        if logprobs is None or not any(counts.values()):
            return []
        top = logprobs.topk(min(max(counts.values()), whole.shape[1]), dim=1)
        return [_TopLogprobs(counts, _to_host(top.indices), _to_host(top.values))]

    def _choose(self, logits: Tensor, metadata: Sequence[SamplingMetadata], bitmasks: Tensor | None) -> Tensor:
        if any(one.temperature or one.bitmask >= 0 for one in metadata):
            settings = to_device([_settings(one, logits.shape[1]) for one in metadata], torch.float64, self._device)
            masks = {} if bitmasks is None else {"bitmasks": bitmasks}
            (token_ids,) = self._run(TopKTopPSample(), logits=logits, settings=settings, **masks)
        else:
            token_ids = logits.argmax(1)
        if any(one.forced_token_id >= 0 for one in metadata):
            forced = self._index([one.forced_token_id for one in metadata])
            token_ids = torch.where(forced >= 0, forced, token_ids)
        return token_ids

    def _stacked(self, bitmasks: Sequence[bytes], width: int) -> Tensor:
        """First one that allows everything. A tokenizer may have fewer ids than the LM head, or more."""
        stacked = torch.empty(
            1 + len(bitmasks), -(-width // 32), dtype=torch.int32, pin_memory=self._device.type == "cuda"
        )
        rows = stacked.numpy()
        rows[0] = -1
        for row, bitmask in zip(rows[1:], bitmasks, strict=True):
            words = np.frombuffer(bitmask, np.int32)[: len(row)]
            row[: len(words)], row[len(words) :] = words, 0
        return stacked.to(self._device, non_blocking=True)

    def _run(self, plugin: Plugin, **inputs: Tensor) -> tuple[Tensor, ...]:
        return (plugin.run if self._device.type == "cuda" else plugin.reference)(self._batch, inputs)

    def _index(self, values: list[int]) -> Tensor:
        return to_device(values, torch.int64, self._device)

    def _joined(self, parts: list[Tensor]) -> Tensor:
        return parts[0] if len(parts) == 1 else torch.cat(parts) if parts else self._prev_sampled_token_ids[:0].clone()


def _settings(metadata: SamplingMetadata, width: int) -> tuple[float, ...]:
    """As `TopKTopPSample` takes them. A greedy row is one with a top-k of 1."""
    if not metadata.temperature:
        return 1, 1, 1, 0, 0, 1 + metadata.bitmask
    temperature, top_k = max(metadata.temperature, MIN_TEMPERATURE), min(metadata.top_k or width, width)
    return temperature, top_k, metadata.top_p, metadata.noise, metadata.min_p, 1 + metadata.bitmask


def _to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True)
