"""The rows of a step that need logits, and how each chooses its token."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence

import msgspec

from tp_runtime.core.request import Request
from tp_workers.protocol.sampling_messages import Penalties, Sample, SamplingMetadata

_BANNED = -1e9  # finite, so that an answer can still end where its grammar allows nothing else
_NO_BIAS: dict[int, float] = {}  # shared, since the garbage collector counts every dict


class Row(msgspec.Struct, frozen=True, gc=False):
    """Hidden from the garbage collector, like `SamplingMetadata`."""

    request: Request
    logits_index: int
    metadata: SamplingMetadata | None


def sampling_row(request: Request, end: int, draft: Sequence[int] = ()) -> Row:
    """For the token after the request's own and `draft`, which stop at row `end` of the batch."""
    return Row(request, end - 1, _metadata(request, draft) if request.needs_sampling_metadata else None)


def scoring_rows(request: Request, end: int) -> Iterator[Row]:
    """The logits at a position score the prompt's next token."""
    stop, num_top_logprobs = request.num_computed_tokens, int(request.params.prompt_logprobs or 0)
    for position in range(request.num_scheduled_prompt_logprobs, min(request.num_prompt_logprobs, stop)):
        request.num_scheduled_prompt_logprobs += 1
        metadata = SamplingMetadata(forced_token_id=request.token_ids[position + 1], num_top_logprobs=num_top_logprobs)
        yield Row(request, end - stop + position, metadata)


def build_sample(rows: Sequence[Row]) -> Sample:
    return Sample({index: row.metadata for index, row in enumerate(rows) if row.metadata})


def _metadata(request: Request, draft: Sequence[int]) -> SamplingMetadata:
    """The noise depends on the seed and the position alone, so a replay samples the same."""
    params, position = request.params, len(request.token_ids) + len(draft)
    digest = hashlib.blake2b(f"{request.seed:x} {position}".encode(), digest_size=6).digest()
    amounts, penalties = (params.presence_penalty, params.frequency_penalty, params.repetition_penalty), None
    if amounts != (0, 0, 1):
        penalties = Penalties([*request.token_ids, *draft], request.num_prompt_tokens, *map(float, amounts))
    logit_bias = {int(token): float(bias) for token, bias in (params.logit_bias or {}).items()}
    if position - request.num_prompt_tokens < params.min_tokens:
        logit_bias |= dict.fromkeys(map(int, request.stop_token_ids), _BANNED)
    return SamplingMetadata(
        temperature=float(params.temperature),
        top_k=max(int(params.top_k), 0),
        top_p=float(params.top_p),
        min_p=float(params.min_p),
        noise=int.from_bytes(digest) / 2**48,
        num_top_logprobs=int(params.logprobs or 0),
        logit_bias=logit_bias or _NO_BIAS,
        penalties=penalties,
    )
