"""A request's whole state. Ranks hold nothing that cannot be rebuilt from it."""

from __future__ import annotations

import hashlib
import secrets
from typing import Protocol

from tp_runtime.adapters.version import AdapterVersion
from tp_runtime.outputs import FinishReason
from tp_runtime.sampling_params import SamplingParams
from tp_workers.protocol.messages import Penalties, SamplingMetadata


class Listener(Protocol):
    """Called on the engine core's thread, so it must be quick. A request ends with `finished` or `failed`, once."""

    def scored(self, logprob: float, top_logprobs: dict[int, float] | None) -> None: ...

    def generated(
        self, token: int, logprob: float, top_logprobs: dict[int, float] | None, last: FinishReason | None
    ) -> bool:
        """Take a token, and say whether the request should stop here."""

    def finished(self) -> None: ...

    def failed(self, error: Exception) -> None: ...


class Request:
    def __init__(
        self, prompt: list[int], params: SamplingParams, adapter: AdapterVersion | None, listener: Listener, limit: int,
        stop_ids: frozenset[int],
    ) -> None:  # fmt: skip
        self.params, self.adapter, self.listener = params, adapter, listener
        self.num_prompt_tokens = len(prompt)
        self.limit = limit  # the most tokens, with the prompt
        self.stop_ids = stop_ids
        self.seed = secrets.randbits(64) if params.seed is None else int(params.seed)
        self.token_ids = list(prompt)  # past `known`, placeholders for tokens that are still being sampled
        self.num_tokens = len(prompt)
        self.num_computed_tokens = 0  # tokens whose keys and values are cached, or will be by the steps already sent
        self.to_score = 0 if params.prompt_logprobs is None else len(prompt) - 1
        self.scores_sent = 0
        self.num_scored_tokens = 0
        self.block_table: list[int] = []
        self.block_hashes: list[bytes] = []  # for the prefix cache
        self.published = 0  # blocks that it has been offered
        self.adapter_slot = 0
        self.blocked_since: int | None = None  # the step at which it came first in the wait for a slot
        self.ended = False
        self._penalised = bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)
        self.plain = not (params.temperature or params.logprobs or params.logit_bias or self._penalised)

    @property
    def num_new_tokens(self) -> int:
        """Tokens that can run now. The last token of a finished sequence never does."""
        return min(len(self.token_ids), self.limit - 1) - self.num_computed_tokens

    def choice(self) -> SamplingMetadata:
        """How to choose the next token. The noise depends on the seed and the position alone, so replays agree."""
        params = self.params
        digest = hashlib.blake2b(f"{self.seed:x} {len(self.token_ids)}".encode(), digest_size=6).digest()
        penalties = None
        if self._penalised:
            amounts = map(float, (params.presence_penalty, params.frequency_penalty, params.repetition_penalty))
            penalties = Penalties(list(self.token_ids), self.num_prompt_tokens, *amounts)
        return SamplingMetadata(
            temperature=float(params.temperature),
            top_k=max(int(params.top_k), 0),
            top_p=float(params.top_p),
            noise=int.from_bytes(digest) / 2**48,
            top_logprobs=int(params.logprobs or 0),
            bias={int(token): float(bias) for token, bias in (params.logit_bias or {}).items()},
            penalties=penalties,
        )

    def forget_unacknowledged(self) -> None:
        """Go back to what the ranks have reported, because they are gone."""
        del self.token_ids[self.num_tokens :]
        self.num_computed_tokens, self.scores_sent, self.block_table = 0, self.num_scored_tokens, []
        self.blocked_since = None
