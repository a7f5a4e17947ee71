"""What `LLM` returns."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal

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
    _other_samples: tuple[Completion, ...] = field(default=(), repr=False)

    @property
    def outputs(self) -> list[Completion]:
        """Each of the prompt's `n` samples, in order. The fields above are the first one's."""
        return [replace(self, _other_samples=()), *self._other_samples]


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
