"""The model's name picks the adapter, and a body becomes requests to the engine."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tp_plugins.errors import ConfigError, RequestError, UnknownAdapterError
from tp_runtime.core.request import Request
from tp_runtime.frontend.llm_engine import LLMEngine
from tp_runtime.openai.protocol.bodies import ChatBody, CompletionBody
from tp_runtime.openai.protocol.errors import ApiError


def base_names(model: str, given: Sequence[str] | None, adapters: Iterable[str]) -> list[str]:
    """What requests may call the base model."""
    names = list(dict.fromkeys(given or [model, model.rstrip("/") or model]))
    for name in set(names).intersection(adapters):
        raise ConfigError(f"{name!r} names both the base model and an adapter")
    return names


class Models:
    def __init__(self, engine: LLMEngine, base: Sequence[str]) -> None:
        self.engine, self.base = engine, base

    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.base, *self.engine.adapter_registry.names()]))

    def adapter(self, model: str) -> str | None:
        return None if not model or model in self.base else model

    def not_found(self, model: str) -> ApiError:
        message = f"the model {model!r:.80} does not exist: it is neither {self.base[0]!r} nor an adapter"
        return ApiError(message, 404, "model_not_found", "model")

    def requests(self, body: CompletionBody | ChatBody) -> list[Request]:
        """One for each choice, checked but not submitted. This may take long: it tokenises, and may read an adapter."""
        engine, chat = self.engine, isinstance(body, ChatBody)
        params = body.sampling_params()
        requests: list[Request] = []
        try:
            version = engine.resolve_adapter(self.adapter(body.model))
            if body.num_top_logprobs is not None:
                engine.tokenizer_for(version).require("logprobs")
            if isinstance(body, ChatBody):
                turns = [message.turn() for message in body.messages]
                prompts = [engine.chat_prompt(turns, version, body.chat_template_kwargs)]
            else:
                prompts = body.prompts
            for prompt in prompts:
                requests += engine.make_request(prompt, params, version).fork()
        except UnknownAdapterError:
            raise self.not_found(body.model) from None
        except RequestError as error:
            which = "" if chat or body.sequences == body.n else f"prompt {len(requests) // body.n}: "
            raise ApiError(f"{which}{error}") from None
        return requests
