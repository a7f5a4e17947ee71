"""Turns the scheduler's decision, a number of tokens for each request, into the two messages of a step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from tp_plugins.batch import Sequences
from tp_runtime.core.request import Request
from tp_runtime.core.sampling_metadata import Row, build_sample, sampling_row, scoring_rows
from tp_workers.protocol.messages import Forward
from tp_workers.protocol.sampling_messages import Sample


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


def build_step(num_scheduled_tokens: Mapping[Request, int], now: float) -> tuple[SchedulerOutput, InFlightStep]:
    """The requests move on as if the step had run, so that the next can be scheduled while it does."""
    requests = sorted(num_scheduled_tokens, key=attrgetter("adapter_slot"))
    sequences = _sequences(requests, [num_scheduled_tokens[request] for request in requests])
    sampling: list[Row] = []
    scoring: list[Row] = []
    end = 0  # of the request's tokens in the batch
    for request, query_len in zip(requests, sequences.query_lens, strict=True):
        end += query_len
        request.num_computed_tokens += query_len
        if request.num_scheduled_prompt_logprobs < request.num_prompt_logprobs:
            scoring += scoring_rows(request, end)
        if request.num_computed_tokens == len(request.token_ids):
            sampling.append(sampling_row(request, end))
            request.token_ids.append(-len(sampling))  # a placeholder: the ranks know this row's token
    rows = sampling + scoring
    forward = Forward(sequences, [row.logits_index for row in rows])
    in_flight = InFlightStep(
        [row.request for row in sampling], [row.request for row in scoring], now, end, len(requests)
    )
    return SchedulerOutput(forward, build_sample(rows)), in_flight


def _sequences(requests: Sequence[Request], query_lens: list[int]) -> Sequences:
    starts = [request.num_computed_tokens for request in requests]
    tokens: list[int] = []
    for request, start, query_len in zip(requests, starts, query_lens, strict=True):
        tokens += request.token_ids[start : start + query_len]
    adapter_slots = [request.adapter_slot for request in requests]
    groups = range(len(requests[0].block_tables))
    block_tables = [request.block_tables[group] for group in groups for request in requests]
    return Sequences(tokens, query_lens, starts, adapter_slots, block_tables)
