"""Turns the scheduler's decision, a number of tokens for each request, into the two messages of a step."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from tp_plugins.batch import Sequences
from tp_runtime.core.request import Request
from tp_workers.protocol.messages import Forward, Sample, SamplingMetadata


class SchedulerOutput(NamedTuple):
    forward: Forward
    sample: Sample


@dataclass(frozen=True)
class InFlightStep:
    """Whose each row of a step's `ModelRunnerOutput` is. The rows that sample come first."""

    sampling: list[Request]
    scoring: list[Request]  # once for each prompt token whose log-probability is wanted
    sent: float
    num_tokens: int
    num_sequences: int


class _Row(NamedTuple):
    request: Request
    logits_index: int
    metadata: SamplingMetadata | None


def build_step(num_scheduled_tokens: Mapping[Request, int], now: float) -> tuple[SchedulerOutput, InFlightStep]:
    """The requests move on as if the step had run, so that the next can be scheduled while it does."""
    requests = sorted(num_scheduled_tokens, key=attrgetter("adapter_slot"))
    sequences = _sequences(requests, [num_scheduled_tokens[request] for request in requests])
    sampling: list[_Row] = []
    scoring: list[_Row] = []
    end = 0  # of the request's tokens in the batch
    for request, query_len in zip(requests, sequences.query_lens, strict=True):
        end += query_len
        request.num_computed_tokens += query_len
        if request.num_scheduled_prompt_logprobs < request.num_prompt_logprobs:
            scoring += _scoring_rows(request, end)
        if request.num_computed_tokens == len(request.token_ids):
            metadata = request.sampling_metadata() if request.needs_sampling_metadata else None
            request.token_ids.append(-1 - len(sampling))  # a placeholder: the ranks know this row's token
            sampling.append(_Row(request, end - 1, metadata))
    rows = sampling + scoring
    forward = Forward(sequences, [row.logits_index for row in rows])
    sample = Sample({index: row.metadata for index, row in enumerate(rows) if row.metadata})
    in_flight = InFlightStep(
        [row.request for row in sampling], [row.request for row in scoring], now, end, len(requests)
    )
    return SchedulerOutput(forward, sample), in_flight


def _sequences(requests: Sequence[Request], query_lens: list[int]) -> Sequences:
    starts = [request.num_computed_tokens for request in requests]
    tokens: list[int] = []
    for request, start, query_len in zip(requests, starts, query_lens, strict=True):
        tokens += request.token_ids[start : start + query_len]
    adapter_slots = [request.adapter_slot for request in requests]
    return Sequences(tokens, query_lens, starts, adapter_slots, [request.block_table for request in requests])


def _scoring_rows(request: Request, end: int) -> Iterator[_Row]:
    """The logits at a position score the prompt's next token."""
    stop, num_top_logprobs = request.num_computed_tokens, int(request.params.prompt_logprobs or 0)
    for position in range(request.num_scheduled_prompt_logprobs, min(request.num_prompt_logprobs, stop)):
        request.num_scheduled_prompt_logprobs += 1
        metadata = SamplingMetadata(forced_token_id=request.token_ids[position + 1], num_top_logprobs=num_top_logprobs)
        yield _Row(request, end - stop + position, metadata)
