"""Sends a call's answer, whole or as server-sent events, for as long as the client is there."""

from __future__ import annotations

import asyncio
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tp_plugins.errors import TpRuntimeError
from tp_runtime.openai.protocol.bodies import ChatBody, CompletionBody
from tp_runtime.openai.protocol.errors import ApiError
from tp_runtime.openai.protocol.replies import Reply
from tp_runtime.openai.server.serving import ServingRequest, ServingState

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
_encode = msgspec.json.Encoder().encode


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(_encode(value), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body(), error.status, _ERROR_HEADERS.get(error.status))


class ServingResponse(Response):
    """Nothing is sent before the first token, so that a request which fails early gets a status that says so."""

    def __init__(self, serving: ServingState, body: CompletionBody | ChatBody) -> None:
        super().__init__()
        self._serving, self._body = serving, body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.ensure_future(self._answer(scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # the body has been read, so only a disconnect can come
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            leaving.cancel()
        if answering.done():
            answering.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = ServingRequest(self._serving, self._body)
        try:
            reply = await call.start()
            if self._body.stream:
                await self._stream(call, reply, send)
            else:
                await (await self._whole(call, reply))(scope, receive, send)
        finally:
            call.close()

    async def _whole(self, call: ServingRequest, reply: Reply) -> Response:
        answers = [answer for _, answer in sorted((await call.take()).items())]
        if self._body.num_top_logprobs is None:
            return json_response(reply.whole(answers))
        return json_response(await asyncio.to_thread(reply.whole, answers))  # log-probabilities are bulky

    async def _stream(self, call: ServingRequest, reply: Reply, send: Send) -> None:
        events = await _events(call, reply)
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while not call.ended:
                await send({"type": "http.response.body", "body": events, "more_body": True})
                events = await _events(call, reply)
            if self._body.stream_options.include_usage:
                events += _event(reply.usage_chunk())
        except TpRuntimeError as error:
            events = _event(ApiError.of(error).body())
        await send({"type": "http.response.body", "body": events + b"data: [DONE]\n\n"})


async def _events(call: ServingRequest, reply: Reply) -> bytes:
    parts = await call.take()
    return b"".join([_event(chunk) for new in parts.items() for chunk in reply.chunks(*new)])


def _event(value: Any) -> bytes:
    return b"data: %b\n\n" % _encode(value)
