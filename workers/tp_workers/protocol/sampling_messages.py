"""How the ranks are to choose a step's tokens, and what they chose."""

from __future__ import annotations

import msgspec

from tp_workers.protocol import Message


class Penalties(msgspec.Struct, frozen=True):
    tokens: list[int]  # the whole sequence; the last ones may be negative, as in `Sequences`
    num_prompt_tokens: int
    presence: float
    frequency: float
    repetition: float


class SamplingMetadata(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """How to choose one row's token, where that is not simply the likeliest.

    A step makes hundreds. If the garbage collector counted them, its full collections would pause every stream.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    noise: float = 0.0  # uniform in [0, 1)
    forced_token_id: int = -1  # a token of the prompt, whose log-probability is wanted
    num_top_logprobs: int = 0
    logit_bias: dict[int, float] = {}
    penalties: Penalties | None = None
    bitmask: int = -1  # its index in `Sample.bitmasks`


class Sample(Message, frozen=True):
    """Choose a token at each of the last `Forward`'s `logits_indices`. Rank 0 replies with `ModelRunnerOutput`."""

    metadata: dict[int, SamplingMetadata] = {}  # by index in `logits_indices`
    bitmasks: list[bytes] = []


class ModelRunnerOutput(Message, frozen=True):
    """A token for each of `logits_indices`. Log-probabilities are raw, unless `LoadModel` said otherwise."""

    sampled_token_ids: list[int]
    logprobs: list[float]
    top_logprobs: dict[int, dict[int, float]] = {}
