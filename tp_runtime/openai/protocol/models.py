"""The model's name picks the adapter, and a body becomes requests to the engine."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from tp_plugins.errors import ConfigError, RequestError, UnknownAdapterError
from tp_runtime.adapters.version import AdapterVersion
from tp_runtime.core.request import Request
from tp_runtime.core.tenant import Tenant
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
    adapter_patterns = True  # see `ChatOptions`
    tenant: Tenant | None = None  # of the requests

    def __init__(self, engine: LLMEngine, base: Sequence[str], split_reasoning: bool = False) -> None:
        self.engine, self.base, self.split_reasoning = engine, base, split_reasoning

    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.base, *self.engine.adapter_registry.names()]))

    def adapter(self, model: str) -> str | None:
        return None if not model or model in self.base else model

    def not_found(self, model: str) -> ApiError:
        message = f"the model {model!r:.80} does not exist: it is neither {self.base[0]!r} nor an adapter"
        return ApiError(message, 404, "model_not_found", "model")

    def resolve(self, model: str) -> AdapterVersion | None:
        """It may read an adapter."""
        try:
            return self.engine.resolve_adapter(self.adapter(model))
        except UnknownAdapterError:
            raise self.not_found(model) from None

    def requests(self, body: CompletionBody | ChatBody) -> list[Request]:
        """One for each choice, checked but not submitted. This may take long: it tokenises, and may read an adapter."""
        engine, params = self.engine, body.sampling_params(self.engine.sampling_defaults)
        tenant, salt = self.tenant, body.cache_salt or None
        requests: list[Request] = []
        try:
            version = self.resolve(body.model)
            if body.num_top_logprobs is not None and not body.return_tokens_as_token_ids:
                engine.tokenizer_for(version).require("logprobs")
            if isinstance(body, ChatBody):
                turns, parse = [message.turn() for message in body.messages], self.split_reasoning or body.needs_parsing
                chat = body.chat_options(self.adapter_patterns)
                return engine.make_chat_request(turns, params, version, chat, parse, tenant, salt).fork()
            for prompt in body.prompts:
                requests += engine.make_request(prompt, params, version, body.add_special_tokens, tenant, salt).fork()
        except RequestError as error:
            which = "" if body.sequences == body.n else f"prompt {len(requests) // body.n}: "
            field = re.match(r"(tools|messages)\S*", str(error))
            raise ApiError(f"{which}{error}", param=field[0] if field else None) from None
        return requests
