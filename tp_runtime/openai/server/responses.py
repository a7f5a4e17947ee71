"""Sends a request's reply, whole or as server-sent events, and aborts it if the client disconnects."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tp_plugins.errors import TpRuntimeError
from tp_runtime.logger import log
from tp_runtime.openai.protocol.bodies import ChatBody, CompletionBody
from tp_runtime.openai.protocol.errors import ApiError
from tp_runtime.openai.protocol.routes import AnyReply
from tp_runtime.openai.server.accounts import Account
from tp_runtime.openai.server.serving import ServingRequest
from tp_runtime.openai.server.state import ServingState
from tp_runtime.outputs import Completion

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


def refusal_for(account: Account | None, error: Exception) -> ApiError:
    """Why the ranks failed may name another tenant's adapter, so only the operator is told."""
    refusal = ApiError.of(error)
    if refusal.status == 503 and refusal is not error and not (account and account.is_operator):
        log.warning("A tenant's request failed: %s", refusal.message)
        return ApiError("the ranks could not run the request; the server's log says why", 503, "unavailable")
    return refusal


class ServingResponse(Response):
    """Nothing is sent before the first token, so that a request which fails early gets a status that says so."""

    def __init__(self, serving: ServingState, account: Account, body: CompletionBody | ChatBody) -> None:
        super().__init__()
        self._serving, self._account, self._body = serving, account, body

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
        with contextlib.closing(ServingRequest(self._serving, self._account, self._body)) as request:
            reply = await request.start()
            if self._body.stream:
                return await self._stream(request, reply, send)
            data = await request.take_outputs(functools.partial(_whole, reply))
        await Response(data, media_type="application/json")(scope, receive, send)

    async def _stream(self, request: ServingRequest, reply: AnyReply, send: Send) -> None:
        encode = functools.partial(_events, reply)
        events = await request.take_outputs(encode)
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while not request.is_finished:
                await send({"type": "http.response.body", "body": events, "more_body": True})
                events = await request.take_outputs(encode)
            events += reply.end()
        except TpRuntimeError as error:
            events = reply.failure(refusal_for(self._account, error))
        await send({"type": "http.response.body", "body": events})


def _whole(reply: AnyReply, outputs: dict[int, Completion]) -> bytes:
    return _encode(reply.whole([output for _, output in sorted(outputs.items())]))


def _events(reply: AnyReply, outputs: dict[int, Completion]) -> bytes:
    return b"".join([reply.events(index, output) for index, output in outputs.items()])
