"""vLLM's routes for tokenising. Each uses the tokenizer of the adapter that `model` names, and may block."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta

from tp_runtime.chat.conversation import ChatOptions, ToolUse
from tp_runtime.frontend.prompt_length import check_length
from tp_runtime.openai.protocol.bodies import IGNORED, Count
from tp_runtime.openai.protocol.errors import ApiError
from tp_runtime.openai.protocol.messages import Message, declared_messages
from tp_runtime.openai.protocol.models import Models
from tp_runtime.openai.protocol.parsing import Body

Json = dict[str, Any]

_MIN_LIMIT = 1 << 17  # tokens. Clients count a text in order to cut it, so it may be longer than the context


class TokenizeBody(Body, kw_only=True):
    model: str = ""
    prompt: str | None = None
    messages: Annotated[list[Message], Meta(min_length=1)] | None = None
    tools: list[Json] = []
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None  # None adds them to a prompt, and not to a chat
    return_token_strs: bool = False

    ignored = IGNORED

    def __post_init__(self) -> None:
        if (self.prompt is None) == (self.messages is None):
            raise ApiError("give either prompt or messages", param="prompt")

    @classmethod
    def declared(cls, given: Mapping[str, Any], prefix: str = "") -> Json:
        return declared_messages(super().declared(given, prefix))


class DetokenizeBody(Body, kw_only=True):
    model: str = ""
    tokens: list[Count]

    ignored = IGNORED


def tokenize(models: Models, body: TokenizeBody) -> Json:
    """The tokens of a prompt, or of a chat's."""
    engine, version, text = models.engine, models.resolve(body.model), body.prompt or ""
    tokenizer = engine.tokenizer_for(version)
    inner = tokenizer.require("tokenising")
    if body.messages:
        options = body.chat_template_kwargs, body.add_generation_prompt, body.continue_final_message
        turns = [message.turn() for message in body.messages]
        chat = ChatOptions(ToolUse.of(body.tools), *options, adapter_patterns=models.adapter_patterns)
        text = engine.render_chat(turns, version, chat).text
    check_length(tokenizer, text, _limit(models))
    ids = tokenizer.encode(text, not body.messages if body.add_special_tokens is None else body.add_special_tokens)
    names = inner.convert_ids_to_tokens(ids) if body.return_token_strs else None
    return {"count": len(ids), "max_model_len": engine.max_model_len, "tokens": ids, "token_strs": names}


def detokenize(models: Models, body: DetokenizeBody) -> Json:
    """The text of tokens, with the special ones spelled out."""
    tokenizer = models.engine.tokenizer_for(models.resolve(body.model))
    size = len(tokenizer.require("detokenising"))
    if len(body.tokens) > _limit(models):
        raise ApiError(f"there are {len(body.tokens)} tokens, and the limit is {_limit(models)}", param="tokens")
    if max(body.tokens, default=0) >= max(size, models.engine.checkpoint.config.vocab_size):
        raise ApiError(f"tokens has the id {max(body.tokens)}, which is out of range", param="tokens")
    return {"prompt": tokenizer.decode(body.tokens, special=True)}


def tokenizer_info(models: Models, model: str) -> Json:
    """The tokenizer's class, its special tokens and the chat template."""
    version = models.resolve(model)
    tokenizer, (template, _) = models.engine.tokenizer_for(version), models.engine.templates_for(version)
    inner = tokenizer.require("tokenizer_info")
    return {"tokenizer_class": type(inner).__name__, **tokenizer.special_tokens, "chat_template": template}


def _limit(models: Models) -> int:
    return max(2 * models.engine.max_model_len, _MIN_LIMIT)
