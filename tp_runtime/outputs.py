"""What `LLM` returns."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tp_workers.protocol.messages import Memory

FinishReason = Literal["stop", "length"]
Tier = Literal["gpu", "host", "disk"]


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A whole answer, or in a stream the part that is new. Only a stream's last part has a `finish_reason`."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    logprobs: list[float]  # one for each of `token_ids`
    top_logprobs: list[dict[int, float]] | None  # the likeliest ids at each, when `logprobs` is above 0
    prompt_token_ids: list[int]
    prompt_logprobs: list[float] | None = None  # of each prompt token after the first, when asked for
    prompt_top_logprobs: list[dict[int, float]] | None = None
    stop_reason: str | int | None = None  # the one of `stop` or `stop_token_ids` that ended it
    adapter_version: int | None = field(default=None, compare=False)  # `AdapterInfo.version` of the one that made it
    num_accepted_tokens: int = field(default=0, compare=False)  # draft tokens, each of which saved a step
    # What a chat's `text` parses into. Calls have random ids, so these do not count in comparisons.
    content: str | None = field(default=None, compare=False)
    reasoning: str | None = field(default=None, compare=False)
    tool_calls: list[dict[str, Any]] = field(default_factory=list, compare=False)
    _other_samples: tuple[Completion, ...] = field(default=(), repr=False)

    @property
    def outputs(self) -> list[Completion]:
        """Each of the prompt's `n` samples, in order. The fields above are the first one's."""
        return [replace(self, _other_samples=()), *self._other_samples]


def join_parts(parts: Sequence[Completion]) -> Completion:
    """Consecutive parts of a stream as one."""
    first, last, flat = parts[0], parts[-1], itertools.chain.from_iterable
    if len(parts) == 1:
        return first
    return replace(
        first,
        text="".join(part.text for part in parts),
        token_ids=list(flat(part.token_ids for part in parts)),
        logprobs=list(flat(part.logprobs for part in parts)),
        top_logprobs=list(flat(part.top_logprobs or () for part in parts)) or None,
        finish_reason=last.finish_reason,
        stop_reason=last.stop_reason,
        num_accepted_tokens=sum(part.num_accepted_tokens for part in parts),
        content=None if first.content is None else "".join(part.content or "" for part in parts),
        reasoning="".join(part.reasoning or "" for part in parts) or None,
        tool_calls=list(flat(part.tool_calls for part in parts)),
    )


@dataclass(frozen=True, kw_only=True)
class RankInfo:
    rank: int
    node: str
    pid: int
    device: str
    engine: str
    memory: Memory


@dataclass(frozen=True, kw_only=True)
class AdapterInfo:
    name: str
    kind: Literal["lora", "dora"]
    rank: int  # the largest of its modules'
    modules: tuple[str, ...]  # the kinds of module that it changes, such as "q_proj"
    size: int  # bytes in the pool of the rank that holds the most
    tier: Tier  # the nearest that holds it
    pinned: bool
    unused: tuple[str, ...] = ()  # parts of a multimodal model that it changes in vain, such as "vision_tower"
    version: int = field(default=1, compare=False)  # counts the loads under this name
