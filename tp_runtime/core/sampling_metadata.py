"""The rows of a step that need logits, and how each chooses its token."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tp_runtime.core.request import Request
from tp_workers.protocol.sampling_messages import Sample, SamplingMetadata


class Row(NamedTuple):
    request: Request
    logits_index: int
    metadata: SamplingMetadata | None


def sampling_row(request: Request, end: int) -> Row:
    """For the request's next token. Its tokens in the batch stop at row `end`."""
    return Row(request, end - 1, request.sampling_metadata() if request.needs_sampling_metadata else None)


def scoring_rows(request: Request, end: int) -> Iterator[Row]:
    """The logits at a position score the prompt's next token."""
    stop, num_top_logprobs = request.num_computed_tokens, int(request.params.prompt_logprobs or 0)
    for position in range(request.num_scheduled_prompt_logprobs, min(request.num_prompt_logprobs, stop)):
        request.num_scheduled_prompt_logprobs += 1
        metadata = SamplingMetadata(forced_token_id=request.token_ids[position + 1], num_top_logprobs=num_top_logprobs)
        yield Row(request, end - stop + position, metadata)


def build_sample(rows: Sequence[Row]) -> Sample:
    return Sample({index: row.metadata for index, row in enumerate(rows) if row.metadata})
