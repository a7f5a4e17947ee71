"""The arguments of `generate`, `chat` and `score`, where each may be one for all prompts or one for each."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from tp_plugins.errors import RequestError
from tp_runtime.core.request import Request
from tp_runtime.frontend.llm_engine import LLMEngine, Prompt
from tp_runtime.sampling_params import SamplingParams
from tp_runtime.tokenizer import Conversation

Prompts = Prompt | Sequence[Prompt]
Conversations = Conversation | Sequence[Conversation]
Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = str | Sequence[str | None] | None

SCORING = SamplingParams(max_tokens=0, prompt_logprobs=0)


def make_requests(engine: LLMEngine, prompts: Prompts, params: Params, adapters: Adapters) -> list[Request]:
    """Every prompt is checked before any runs."""
    listed = _listed("prompts", prompts, Integral)
    each_params = _one_each("sampling_params", SamplingParams() if params is None else params, len(listed))
    each_adapter = _one_each("adapters", adapters, len(listed))
    requests = []
    for index, arguments in enumerate(zip(listed, each_params, each_adapter, strict=True)):
        try:
            requests.append(engine.make_request(*arguments))
        except RequestError as error:
            raise RequestError(f"prompt {index}: {error}" if len(listed) > 1 else str(error)) from None
    return requests


def chat_prompts(engine: LLMEngine, messages: Conversations, adapters: Adapters) -> list[list[int]]:
    conversations = _listed("messages", messages, Mapping)
    return list(map(engine.chat_prompt, conversations, _one_each("adapters", adapters, len(conversations))))


def _listed(name: str, given: Any, item: type) -> list[Any]:
    """A list of `item` is one prompt or conversation, not many."""
    if isinstance(given, str):
        return [given]
    if not isinstance(given, Iterable) or isinstance(given, bytes | Mapping):
        raise RequestError(f"{name} must be a list, not {type(given).__name__}")
    listed = given.tolist() if hasattr(given, "tolist") else list(given)
    return [listed] if listed and isinstance(listed[0], item) else listed


def _one_each(name: str, given: Any, count: int) -> Sequence[Any]:
    if isinstance(given, str) or not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise RequestError(f"{name} has {len(given)} entries for {count} prompts")
    return given
