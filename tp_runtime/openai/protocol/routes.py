"""The routes that generate, with the body and the reply of each."""

from __future__ import annotations

from collections.abc import Sequence

from tp_runtime.core.request import Request
from tp_runtime.openai.protocol.bodies import ChatBody, CompletionBody
from tp_runtime.openai.protocol.models import Models
from tp_runtime.openai.protocol.replies import Reply
from tp_runtime.openai.protocol.responses_body import ResponsesBody, ResponsesChat
from tp_runtime.openai.protocol.responses_reply import ResponsesReply

AnyBody = CompletionBody | ChatBody | ResponsesBody
AnyReply = Reply | ResponsesReply

ROUTES: dict[str, type[AnyBody]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
    "/v1/responses": ResponsesBody,
}


def make_reply(models: Models, body: CompletionBody | ChatBody, requests: Sequence[Request]) -> AnyReply:
    """`body` is what `generation()` gave."""
    return ResponsesReply(models, body, requests) if isinstance(body, ResponsesChat) else Reply(models, body, requests)
