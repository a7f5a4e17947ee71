"""The bodies of completion and chat requests: OpenAI's fields, and those of vLLM's that we support."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from tp_runtime.chat.conversation import ChatOptions, ToolUse
from tp_runtime.openai.protocol.errors import ApiError, naming_field
from tp_runtime.openai.protocol.messages import Message, declared_messages
from tp_runtime.openai.protocol.parsing import Body, unsupported
from tp_runtime.sampling_params import SamplingParams, StructuredOutputsParams

MAX_N = 128
MAX_SEQUENCES = 1024  # prompts times n
MAX_TOP_LOGPROBS = 20
MAX_LISTED_TOKENS = 1024  # in logit_bias and in stop_token_ids

# What clients and gateways add for their own records and caches.
IGNORED = frozenset({
    "cache_control", "cache_prompt", "client_metadata", "keep_alive", "metadata", "prediction", "prompt_cache_key",
    "prompt_cache_options", "prompt_cache_retention", "request_id", "safety_identifier", "service_tier", "session_id",
    "store", "trace_id", "usage", "user",
})  # fmt: skip

TopLogprobs = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
Count = Annotated[int, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(msgspec.Struct):
    schema: dict[str, Any]


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None


class GenerationBody(Body, kw_only=True):
    model: str = ""
    n: Annotated[int, Meta(ge=1, le=MAX_N)] = 1
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    echo: bool = False
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Share | None = None
    min_tokens: Count = 0
    seed: int | None = None
    stop: str | list[str] = ""
    stop_token_ids: Annotated[list[Count], Meta(max_length=MAX_LISTED_TOKENS)] = []
    ignore_eos: bool = False
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None
    logit_bias: Annotated[dict[int, float], Meta(max_length=MAX_LISTED_TOKENS)] = {}
    response_format: ResponseFormat = msgspec.field(default_factory=ResponseFormat)
    structured_outputs: dict[str, Any] = {}
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""

    format_field: ClassVar[str] = "response_format"  # as the client wrote it
    ignored = IGNORED | {"parallel_tool_calls"}
    neutral = {
        "add_generation_prompt": (True,), "allowed_token_ids": ([],), "bad_words": ([],), "best_of": (1,),
        "continue_final_message": (False,), "function_call": ("none", "auto"), "functions": ([],),
        "include_reasoning": (True,), "length_penalty": (1,), "modalities": (["text"],), "priority": (0,),
        "spaces_between_special_tokens": (True,), "suffix": ("",),
        "tool_choice": ("none", "auto"), "tools": ([],), "use_beam_search": (False,), "verbosity": ("medium",),
    }  # fmt: skip

    @property
    def sequences(self) -> int:
        return self.n

    @property
    def num_top_logprobs(self) -> int | None:
        """How many of the likeliest tokens to report at each position. None asks for no log-probabilities."""
        raise NotImplementedError

    @property
    def num_prompt_logprobs(self) -> int | None:
        """The same for the prompt's positions."""
        return self.num_top_logprobs if self.echo else None

    @property
    def token_limit(self) -> int | None:
        raise NotImplementedError

    def generation(self) -> Any:
        """What the engine is to answer. A body of the Responses API gives a chat."""
        return self

    def sampling_params(self, defaults: Mapping[str, Any] | None = None) -> SamplingParams:
        """`defaults` are the model's, for the fields that the body leaves out."""
        prompt_logprobs = self.num_prompt_logprobs
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        given = {
            "max_tokens": self.token_limit,
            "temperature": 0 if self.top_p == 0 else self.temperature,
            "top_k": self.top_k,
            "top_p": 1 if self.top_p == 0 else self.top_p,
            "min_p": self.min_p,
            "repetition_penalty": self.repetition_penalty,
        }
        chosen: dict[str, Any] = {"max_tokens": None, **(defaults or {})}
        chosen |= {name: value for name, value in given.items() if value is not None}
        structured_outputs = self._structured_outputs()
        with naming_field():
            return SamplingParams(
                **chosen,
                n=self.n,
                min_tokens=self.min_tokens,
                seed=self.seed,
                stop=[stop for stop in stops if stop],
                stop_token_ids=self.stop_token_ids,
                ignore_eos=self.ignore_eos,
                logprobs=self.num_top_logprobs,
                prompt_logprobs=(prompt_logprobs or 0) if self.token_limit == 0 else prompt_logprobs,
                presence_penalty=self.presence_penalty,
                frequency_penalty=self.frequency_penalty,
                logit_bias=self.logit_bias,
                structured_outputs=structured_outputs,
                skip_special_tokens=self.skip_special_tokens,
                include_stop_str_in_output=self.include_stop_str_in_output,
            )

    def _structured_outputs(self) -> StructuredOutputsParams | None:
        given = {name: value for name, value in self.structured_outputs.items() if value not in (None, False)}
        for name in given.keys() - StructuredOutputsParams.__dataclass_fields__:
            raise unsupported(f"structured_outputs.{name:.80}")
        kind, schema = self.response_format.type, self.response_format.json_schema
        if kind == "text":
            with naming_field("structured_outputs"):
                return StructuredOutputsParams(**given) if given else None
        if given:
            raise ApiError(f"{self.format_field} and structured_outputs cannot both be given", param=self.format_field)
        if kind == "json_object":
            return StructuredOutputsParams(json_object=True)
        if not schema:
            raise ApiError(f"{self.format_field} of type json_schema has no schema", param=self.format_field)
        with naming_field(self.format_field):
            return StructuredOutputsParams(json=schema.schema)

    @classmethod
    def declared(cls, given: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        if given.get("best_of") == given.get("n"):
            given = {**given, "best_of": None}
        for name in ("json", "regex", "choice", "grammar"):
            if given.get(f"guided_{name}") is not None:
                message = f"guided_{name} is not supported; send it as {name} in structured_outputs"
                raise ApiError(message, code="unsupported_parameter", param=f"guided_{name}")
        return super().declared(given, prefix)


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    max_tokens: Count | None = 16
    logprobs: TopLogprobs | None = None
    prompt_logprobs: TopLogprobs | None = None
    add_special_tokens: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.prompt, list) and len(set(map(type, self.prompt))) > 1:
            raise ApiError("prompt must be a string, token ids, or a list of one of these kinds", param="prompt")
        if self.sequences > MAX_SEQUENCES:
            message = f"the prompts times n make {self.sequences} sequences, and the limit is {MAX_SEQUENCES}"
            raise ApiError(message, param="prompt")
        if self.prompt_logprobs is not None and (self.stream or self.echo):
            raise unsupported("prompt_logprobs", " with stream" if self.stream else " with echo")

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
    def num_prompt_logprobs(self) -> int | None:
        """A token's rank says at least whether it was the likeliest."""
        return super().num_prompt_logprobs if self.prompt_logprobs is None else max(self.prompt_logprobs, 1)

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens

    @classmethod
    def declared(cls, given: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        """As in vLLM, an explicit null for `max_tokens` means no limit."""
        return super().declared(given, prefix) | {"max_tokens": given.get("max_tokens", 16)}


class ChatBody(GenerationBody, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Annotated[str, Meta(max_length=64)] = ""
    include_reasoning: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False

    ignored = IGNORED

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

    @property
    def needs_parsing(self) -> bool:
        """A chat that uses none of these gets the reply's whole text as its content, unless the server splits all."""
        schema = self.structured_outputs or self.response_format.type != "text"
        tools = self.tools or any(message.tool_calls or message.role == "tool" for message in self.messages)
        return bool(schema or tools or self.reasoning_effort or not self.include_reasoning)

    def chat_options(self, adapter_patterns: bool = True) -> ChatOptions:
        variables, effort = self.chat_template_kwargs, self.reasoning_effort
        if effort:  # most templates know only whether to think
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables
        with naming_field():
            return ChatOptions(
                ToolUse.of(self.tools, self.tool_choice, self.parallel_tool_calls), variables,
                self.add_generation_prompt, self.continue_final_message, self.add_special_tokens, adapter_patterns,
            )  # fmt: skip

    @classmethod
    def declared(cls, given: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        return declared_messages(super().declared(given, prefix))
