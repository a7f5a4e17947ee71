"""Sends a request's reply, whole or as server-sent events, and aborts it if the client disconnects."""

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
        responding = asyncio.ensure_future(self._respond(scope, receive, send))
        disconnect = asyncio.ensure_future(receive())  # the body has been read, so only a disconnect can come
        try:
            await asyncio.wait([responding, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            responding.cancel()
            disconnect.cancel()
        if responding.done():
            responding.result()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = ServingRequest(self._serving, self._body)
        try:
            reply = await request.start()
            if self._body.stream:
                await self._stream(request, reply, send)
            else:
                await (await self._full_response(request, reply))(scope, receive, send)
        finally:
            request.close()

    async def _full_response(self, request: ServingRequest, reply: Reply) -> Response:
        outputs = [output for _, output in sorted((await request.get_outputs()).items())]
        if self._body.num_top_logprobs is None:
            return json_response(reply.whole(outputs))
        return json_response(await asyncio.to_thread(reply.whole, outputs))  # log-probabilities are bulky

    async def _stream(self, request: ServingRequest, reply: Reply, send: Send) -> None:
        events = await _events(request, reply)
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while not request.is_finished:
                await send({"type": "http.response.body", "body": events, "more_body": True})
                events = await _events(request, reply)
            if self._body.stream_options.include_usage:
                events += _event(reply.usage_chunk())
        except TpRuntimeError as error:
            events = _event(ApiError.of(error).body())
        await send({"type": "http.response.body", "body": events + b"data: [DONE]\n\n"})


async def _events(request: ServingRequest, reply: Reply) -> bytes:
    outputs = await request.get_outputs()
    return b"".join([_event(chunk) for index, output in outputs.items() for chunk in reply.chunks(index, output)])


def _event(value: Any) -> bytes:
    return b"data: %b\n\n" % _encode(value)
