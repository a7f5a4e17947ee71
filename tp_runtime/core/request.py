"""A request's whole state. Ranks hold nothing that cannot be rebuilt from it."""

from __future__ import annotations

import enum
import hashlib
import json
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

from tp_runtime.adapters.version import AdapterVersion
from tp_runtime.core.tenant import Tenant
from tp_runtime.grammar import Grammar
from tp_runtime.outputs import FinishReason
from tp_runtime.sampling_params import SamplingParams


class RequestStatus(enum.Enum):
    """Where a request is. Only the thread of the engine core that owns it changes this."""

    NEW = enum.auto()  # on its way to an engine core
    HELD = enum.auto()  # in the `Quarantine`, which every request passes before the scheduler
    WAITING = enum.auto()  # in the scheduler's queue: it is new, or was preempted
    RUNNING = enum.auto()  # it holds KV blocks, and its adapter's slot
    FINISHED = enum.auto()


class EngineCoreOutput(NamedTuple):
    """A sampled token, the log-probability of the next prompt token, or neither. The last has a reason or an error."""

    request: Request
    token_id: int | None = None
    logprob: float | None = None
    top_logprobs: dict[int, float] | None = None
    finish_reason: FinishReason | None = None
    error: Exception | None = None
    accepted: bool = False  # an accepted draft saved the step for this token


class Request:
    def __init__(
        self, prompt: list[int], params: SamplingParams, adapter: AdapterVersion | None, max_num_tokens: int,
        stop_token_ids: frozenset[int] = frozenset(), tenant: Tenant | None = None, cache_salt: str | None = None,
    ) -> None:  # fmt: skip
        self.params, self.adapter, self.stop_token_ids = params, adapter, stop_token_ids
        self.tenant = tenant  # with none, its adapter's name is its tenant, and the base model is one
        self.cache_salt = cache_salt
        self.call: object = None  # the same for requests that one caller waits for, and gets all at once
        self.offline = False  # it is part of a job over several adapters, which counts as one tenant
        self.grammar: Grammar | None = None  # of `params.structured_outputs`
        self.seed = secrets.randbits(64) if params.seed is None else int(params.seed)
        self.status = RequestStatus.NEW
        self.arrival = 0  # the prompt tokens that the scheduler had run when it came
        self.streaming = False  # a client waits for each token, so steps should be short
        self.abort_requested = False  # any thread may set it
        self.on_output: Callable[[EngineCoreOutput], None] = lambda output: None  # called on the output thread
        self.make_parser: Callable[[], Any] | None = None  # of a chat's reply, for the `OutputProcessor`

        # Past `num_tokens` are placeholders for the tokens that steps in flight are sampling.
        self.token_ids = list(prompt)
        self.num_tokens = self.num_prompt_tokens = len(prompt)
        self.max_num_tokens = max_num_tokens  # the prompt included
        self.num_computed_tokens = 0  # whose KV is cached, or will be by the steps in flight
        self.num_preempted_tokens = 0  # the most that it had computed when it was preempted

        self.num_prompt_logprobs = 0 if params.prompt_logprobs is None else len(prompt) - 1
        self.num_scheduled_prompt_logprobs = 0
        self.num_reported_prompt_logprobs = 0

        self.block_tables: list[list[int]] = []  # one for each group of layers
        self.block_hashes: list[bytes] = []
        self.prompt_hash = b""
        self.adapter_slot = 0
        self.blocked_since: int | None = None  # the step at which it came first in the wait for an adapter slot

        has_penalties = params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
        self.needs_sampling_metadata = bool(
            params.temperature or params.logprobs or params.logit_bias or params.min_tokens or has_penalties
        )

    @property
    def is_finished(self) -> bool:
        return self.status is RequestStatus.FINISHED

    @property
    def num_new_tokens(self) -> int:
        """Tokens that can run now. The last token of a finished sequence never does."""
        return min(len(self.token_ids), self.max_num_tokens - 1) - self.num_computed_tokens

    @property
    def is_decoding(self) -> bool:
        return self.num_computed_tokens >= max(self.num_prompt_tokens, len(self.token_ids) - 1)

    @property
    def has_placeholders(self) -> bool:
        return self.num_tokens < len(self.token_ids)

    @property
    def root_hash(self) -> bytes:
        """The parent of its first block's hash. Only requests with one adapter version, tenant and salt share KV."""
        scope = [self.adapter and self.adapter.number, self.tenant and self.tenant.name, self.cache_salt]
        return hashlib.blake2b(json.dumps(scope).encode(), digest_size=32).digest()

    def fork(self) -> list[Request]:
        """This new request, and one for each further sample of `params.n`. They share KV through the prefix cache."""
        samples = [self]
        for index in range(1, self.params.n):
            sample = Request(self.token_ids, self.params, self.adapter, self.max_num_tokens, self.stop_token_ids)
            sample.seed, sample.grammar, sample.make_parser = self.seed + index, self.grammar, self.make_parser
            sample.tenant, sample.cache_salt, sample.offline = self.tenant, self.cache_salt, self.offline
            samples.append(sample)
        return samples

    def finish(self) -> None:
        self.status = RequestStatus.FINISHED
        self.adapter = self.grammar = None  # whoever keeps the request must not keep the version's files

    def reset_for_replay(self) -> None:
        """Go back to what the ranks have reported, because they are gone."""
        del self.token_ids[self.num_tokens :]
        self.num_computed_tokens, self.num_scheduled_prompt_logprobs = 0, self.num_reported_prompt_logprobs
        self.block_tables, self.blocked_since = [], None
        self.status = RequestStatus.HELD


def make_probe(adapter: AdapterVersion | None = None) -> Request:
    """A request for one token, which shows that the ranks can run."""
    return Request([0], SamplingParams(max_tokens=1, temperature=0), adapter, max_num_tokens=2)
