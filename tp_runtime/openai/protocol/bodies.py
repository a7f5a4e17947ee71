"""The bodies of completion and chat requests: OpenAI's fields, and those of vLLM's that we support."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tp_plugins.errors import RequestError
from tp_runtime.openai.protocol.errors import ApiError
from tp_runtime.openai.protocol.parsing import Body, unsupported
from tp_runtime.sampling_params import SamplingParams

MAX_N = 128
MAX_SEQUENCES = 1024  # prompts times n
MAX_TOP_LOGPROBS = 20
MAX_LISTED_TOKENS = 1024  # in logit_bias and in stop_token_ids

TopLogprobs = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
Count = Annotated[int, Meta(ge=0)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationBody(Body, kw_only=True):
    model: str = ""
    n: Annotated[int, Meta(ge=1, le=MAX_N)] = 1
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    echo: bool = False
    temperature: Annotated[float, Meta(ge=0)] = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    seed: int | None = None
    stop: str | list[str] = ""
    stop_token_ids: Annotated[list[Count], Meta(max_length=MAX_LISTED_TOKENS)] = []
    ignore_eos: bool = False
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0)] = 1.0
    logit_bias: Annotated[dict[int, float], Meta(max_length=MAX_LISTED_TOKENS)] = {}
    return_token_ids: bool = False
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""

    ignored = frozenset({
        "metadata", "parallel_tool_calls", "prediction", "prompt_cache_key", "prompt_cache_retention", "request_id",
        "safety_identifier", "service_tier", "store", "user",
    })  # fmt: skip
    neutral = {
        "add_generation_prompt": (True,), "allowed_token_ids": ([],), "bad_words": ([],), "best_of": (1,),
        "continue_final_message": (False,), "function_call": ("none", "auto"), "functions": ([],),
        "include_reasoning": (True,), "include_stop_str_in_output": (False,), "length_penalty": (1,), "min_p": (0,),
        "min_tokens": (0,), "modalities": (["text"],), "priority": (0,), "response_format": ({"type": "text"},),
        "return_tokens_as_token_ids": (False,), "skip_special_tokens": (True,),
        "spaces_between_special_tokens": (True,), "suffix": ("",), "tool_choice": ("none", "auto"), "tools": ([],),
        "use_beam_search": (False,),
    }  # fmt: skip

    @property
    def sequences(self) -> int:
        return self.n

    @property
    def num_top_logprobs(self) -> int | None:
        """How many of the likeliest tokens to report at each position. None asks for no log-probabilities."""
        raise NotImplementedError

    @property
    def token_limit(self) -> int | None:
        raise NotImplementedError

    def sampling_params(self) -> SamplingParams:
        prompt_logprobs = self.num_top_logprobs if self.echo else None
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        try:
            return SamplingParams(
                max_tokens=self.token_limit,
                temperature=self.temperature if self.top_p else 0,
                top_k=self.top_k,
                top_p=self.top_p or 1,
                n=self.n,
                seed=self.seed,
                stop=[stop for stop in stops if stop],
                stop_token_ids=self.stop_token_ids,
                ignore_eos=self.ignore_eos,
                logprobs=self.num_top_logprobs,
                prompt_logprobs=(prompt_logprobs or 0) if self.token_limit == 0 else prompt_logprobs,
                presence_penalty=self.presence_penalty,
                frequency_penalty=self.frequency_penalty,
                repetition_penalty=self.repetition_penalty,
                logit_bias=self.logit_bias,
            )
        except RequestError as error:
            raise ApiError(str(error), param=str(error).split()[0]) from None

    @classmethod
    def declared(cls, given: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        if given.get("best_of") == given.get("n"):
            given = {**given, "best_of": None}
        return super().declared(given, prefix)


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    max_tokens: Count | None = 16
    logprobs: TopLogprobs | None = None

    neutral = {**GenerationBody.neutral, "add_special_tokens": (True,)}

    def __post_init__(self) -> None:
        if isinstance(self.prompt, list) and len(set(map(type, self.prompt))) > 1:
            raise ApiError("prompt must be a string, token ids, or a list of one of these kinds", param="prompt")
        if self.sequences > MAX_SEQUENCES:
            message = f"the prompts times n make {self.sequences} sequences, and the limit is {MAX_SEQUENCES}"
            raise ApiError(message, param="prompt")

    @property
    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if several else [self.prompt]

    @property
    def sequences(self) -> int:
        return self.n * len(self.prompts)

    @property
    def num_top_logprobs(self) -> int | None:
        return self.logprobs

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens

    @classmethod
    def declared(cls, given: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        """As in vLLM, an explicit null for `max_tokens` means no limit."""
        return super().declared(given, prefix) | {"max_tokens": given.get("max_tokens", 16)}


class TextPart(msgspec.Struct):
    type: Literal["text"]
    text: str


class Message(Body, kw_only=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart] = ""
    name: str = ""

    ignored = frozenset({"annotations", "cache_control", "parsed"})
    neutral = {"tool_calls": ([],), "refusal": ("",), "reasoning": ("",), "reasoning_content": ("",)}

    def turn(self) -> dict[str, str]:
        """As chat templates expect it. They know OpenAI's `developer` as `system`."""
        content = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        turn = {"role": "system" if self.role == "developer" else self.role, "content": content}
        return turn | {"name": self.name} if self.name else turn

    @classmethod
    def declared(cls, given: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        if given.get("role") in ("tool", "function"):
            raise unsupported(f"{prefix}role", f" {given['role']!r}")
        if given.get("content") is None and given.get("role") != "assistant":
            raise ApiError(f"{prefix}content is missing", param=f"{prefix}content")
        for index, part in enumerate(given["content"] if isinstance(given.get("content"), list) else ()):
            if isinstance(part, dict) and part.get("type", "text") != "text":
                raise unsupported(f"{prefix}content[{index}]", f" of type {part['type']!r:.80}")
        return super().declared(given, prefix)


class ChatBody(GenerationBody, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    chat_template_kwargs: dict[str, Any] = {}

    neutral = {**GenerationBody.neutral, "add_special_tokens": (False,)}

    def __post_init__(self) -> None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", param="top_logprobs")
        if self.echo:
            raise unsupported("echo", " in a chat")

    @property
    def num_top_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @classmethod
    def declared(cls, given: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        fields = super().declared(given, prefix)
        if isinstance(fields.get("messages"), list):
            fields["messages"] = [
                Message.declared(message, f"messages[{index}].") if isinstance(message, dict) else message
                for index, message in enumerate(fields["messages"])
            ]
        return fields


ROUTES: dict[str, type[CompletionBody] | type[ChatBody]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
}
