"""Turns the scheduler's decision, a number of tokens for each request, into the two messages of a step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from tp_plugins.batch import Sequences
from tp_plugins.cache import CacheGroup, block_tables_at
from tp_runtime.core.request import Request
from tp_runtime.core.sampling_metadata import Row, build_sample, sampling_row, scoring_rows
from tp_workers.protocol.draft_lookup import DraftLookup
from tp_workers.protocol.messages import Forward
from tp_workers.protocol.sampling_messages import Sample


class SchedulerOutput(NamedTuple):
    forward: Forward
    sample: Sample


class Drafts(NamedTuple):
    """The input tokens of a request's rows after its first. Placeholders are replaced when the step before returns."""

    token_ids: dict[Request, list[int]]
    lookups: dict[Request, DraftLookup]


@dataclass(frozen=True)
class InFlightStep:
    """Whose each row of a step's `ModelRunnerOutput` is. The rows that sample come first."""

    sampling: dict[Request, int]  # the row of each one's next token
    drafts: Drafts
    scoring: dict[int, Request]  # a row for each prompt token whose log-probability is wanted
    sent: float
    num_tokens: int
    num_sequences: int


def placeholder(row: int) -> int:
    """Stands for the token that a row of the step before samples, which the ranks know first."""
    return -1 - row


def build_step(
    num_scheduled_tokens: Mapping[Request, int], drafts: Drafts, groups: Sequence[CacheGroup],
    now: float,
) -> tuple[SchedulerOutput, InFlightStep]:  # fmt: skip
    """The requests move on as if the step had run and accepted no draft, so that the next can be scheduled."""
    requests = sorted(num_scheduled_tokens, key=attrgetter("adapter_slot"))
    query_lens = [num_scheduled_tokens[request] for request in requests]
    sequences = _sequences(requests, query_lens)
    if drafts.token_ids:
        sequences = _with_drafts(sequences, [drafts.token_ids.get(request, ()) for request in requests], groups)
    rows: list[Row] = []
    scoring: list[Row] = []
    sampling: dict[Request, int] = {}
    end = 0  # of the request's tokens in the batch
    for request, query_len in zip(requests, query_lens, strict=True):
        end += query_len
        request.num_computed_tokens += query_len
        if request.num_scheduled_prompt_logprobs < request.num_prompt_logprobs:
            scoring += scoring_rows(request, end)
        if request.num_computed_tokens == len(request.token_ids):
            row = sampling[request] = len(rows)
            rows.append(sampling_row(request, end))
            if draft := drafts.token_ids.get(request):
                rows += (sampling_row(request, end + count, draft[:count]) for count in range(1, len(draft) + 1))
                end += len(draft)
            request.token_ids.append(placeholder(row))
    scored = {index: row.request for index, row in enumerate(scoring, len(rows))}
    rows += scoring
    forward = Forward(sequences, [row.logits_index for row in rows], list(drafts.lookups.values()))
    in_flight = InFlightStep(sampling, drafts, scored, now, end, len(sequences.query_lens))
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


def _with_drafts(plain: Sequences, drafts: Sequence[Sequence[int]], groups: Sequence[CacheGroup]) -> Sequences:
    """Each draft token is a sequence of its own on its request's KV blocks, so a step stays on the decode kernels."""
    tokens: list[int] = []
    query_lens: list[int] = []
    owners: list[int] = []  # each sequence's index in `plain`
    starts: list[int] = []
    for index, (span, draft) in enumerate(zip(plain.spans(), drafts, strict=True)):
        tokens += [*plain.tokens[span.rows], *draft]
        query_lens += [plain.query_lens[index], *[1] * len(draft)]
        owners += [index] * (1 + len(draft))
        starts += range(span.start, span.start + 1 + len(draft))
    adapter_slots = [plain.adapter_slots[owner] for owner in owners]
    return Sequences(tokens, query_lens, starts, adapter_slots, block_tables_at(groups, plain, owners, starts))
