"""The arguments of `generate`, `chat` and `score`, where each may be one for all prompts or one for each."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from tp_plugins.errors import RequestError
from tp_runtime.adapters.version import AdapterVersion
from tp_runtime.chat.conversation import ChatOptions, ToolChoice, Tools, ToolUse
from tp_runtime.core.request import Request
from tp_runtime.frontend.llm_engine import LLMEngine, Prompt
from tp_runtime.sampling_params import SamplingParams
from tp_runtime.tokenizer import Conversation

Prompts = Prompt | Sequence[Prompt]
Conversations = Conversation | Sequence[Conversation]
Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = str | Sequence[str | None] | None

SCORING = SamplingParams(max_tokens=0, prompt_logprobs=0)


def make_request(engine: LLMEngine, prompt: Prompt, params: SamplingParams | None, adapter: str | None) -> Request:
    """For a stream."""
    request = engine.make_request(prompt, params or _default_params(engine), engine.resolve_adapter(adapter))
    if request.params.n > 1:
        raise RequestError(f"a stream is one answer, but n is {request.params.n}; use generate, or a stream for each")
    return request


def make_requests(
    engine: LLMEngine, prompts: Prompts, params: Params, adapters: Adapters, add_special_tokens: bool = True
) -> list[Request]:
    """Every prompt is checked before any runs."""
    make = functools.partial(engine.make_request, add_special_tokens=add_special_tokens)
    return _make_requests(engine, make, _listed("prompts", prompts, Integral), params, adapters)


def make_chat_requests(
    engine: LLMEngine, messages: Conversations, params: Params, adapters: Adapters, tools: Tools | None = None,
    tool_choice: ToolChoice = "auto", parallel_tool_calls: bool = True, *options: Any,
) -> list[Request]:  # fmt: skip
    """`options` are the other fields of `ChatOptions`."""
    chat = ChatOptions(ToolUse.of(tools, tool_choice, parallel_tool_calls), *options)
    make = functools.partial(engine.make_chat_request, chat=chat)
    return _make_requests(engine, make, _listed("messages", messages, Mapping), params, adapters)


def _default_params(engine: LLMEngine) -> SamplingParams:
    return SamplingParams(**engine.sampling_defaults)


def _make_requests(
    engine: LLMEngine, make: Callable[..., Request], prompts: Sequence[Any], params: Params, adapters: Adapters
) -> list[Request]:
    versions = _resolve(engine, adapters, len(prompts))
    each_params = _one_each("sampling_params", _default_params(engine) if params is None else params, len(prompts))
    requests = []
    for index, arguments in enumerate(zip(prompts, each_params, versions, strict=True)):
        try:
            requests.append(make(*arguments))
        except RequestError as error:
            raise RequestError(f"prompt {index}: {error}" if len(prompts) > 1 else str(error)) from None
    return requests


def _resolve(engine: LLMEngine, adapters: Adapters, count: int) -> list[AdapterVersion | None]:
    """Each name is resolved once. What is not a name may not be hashable, and goes straight to its refusal."""
    once = functools.cache(engine.resolve_adapter)
    names = _one_each("adapters", adapters, count)
    return [once(name) if isinstance(name, str) else engine.resolve_adapter(name) for name in names]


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
