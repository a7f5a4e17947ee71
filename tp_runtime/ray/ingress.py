"""Serve's ingress. Its proxy routes by headers alone, and OpenAI's clients name the adapter in the body."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from ray.exceptions import RayActorError
from ray.serve.handle import DeploymentHandle
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tp_runtime.logger import log
from tp_runtime.openai.protocol.errors import ApiError
from tp_runtime.openai.protocol.parsing import MAX_BODY_BYTES

_FORWARDED = ("type", "http_version", "method", "scheme", "query_string", "headers")
_MAX_NAME = 255
_SCRAPE_SECONDS = 10.0


class OpenAiIngress:
    """It checks nothing: keys, limits and errors are those of the replica's application."""

    def __init__(self, server: DeploymentHandle) -> None:
        self._server = server

    def __serve_build_asgi_app__(self) -> ASGIApp:
        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "http":
                with contextlib.suppress(ClientDisconnect):
                    await self._forward(scope, receive, send)

        return app

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = await _read(Request(scope, receive))
        path = scope["path"].removeprefix(scope.get("root_path", "").rstrip("/")) or "/"  # without the route prefix
        server = self._server.options(stream=True, multiplexed_model_id=_model_of(body))
        messages: Any = server.respond.remote({name: scope[name] for name in _FORWARDED} | {"path": path}, body)
        headers = None
        try:
            async for message in messages:
                if path == "/metrics" and message.get("status") == 200:  # so the key may read them
                    return await (await self._metrics())(scope, receive, send)
                headers = message.get("headers", headers)
                await send(message)
        except RayActorError:
            error = ApiError("the replica that had the request has died; send it again", 503, "unavailable")
            if headers is None:
                await JSONResponse(error.body(), error.status)(scope, receive, send)
            elif dict(headers).get(b"content-type", b"").startswith(b"text/event-stream"):
                await send({"type": "http.response.body", "body": b"data: %b\n\n" % msgspec.json.encode(error.body())})
            else:
                raise
        except BaseException:
            messages.cancel()
            raise

    async def _metrics(self) -> Response:
        scrapes = await self._server.broadcast("scrape").results_async(
            timeout_s=_SCRAPE_SECONDS, return_exceptions=True
        )
        return Response(generate_latest(_Labelled(scrapes)), media_type=CONTENT_TYPE_LATEST)  # type: ignore[arg-type]


class _Labelled:
    """The metrics of every replica, with its id as a label."""

    def __init__(self, scrapes: list[tuple[str, list[Metric]] | Exception]) -> None:
        self._scrapes = scrapes

    def collect(self) -> Iterator[Metric]:
        merged: dict[str, Metric] = {}
        for scrape in self._scrapes:
            if isinstance(scrape, Exception):
                log.warning("A replica is missing from /metrics: %s", scrape)
                continue
            replica, families = scrape
            for family in families:
                into = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                into.samples += [one._replace(labels=one.labels | {"replica": replica}) for one in family.samples]
        return iter(merged.values())


class _Named(msgspec.Struct):
    model: str = ""


def _model_of(body: bytes) -> str:
    """Empty for a body that names none, or that the replica will refuse."""
    try:
        return msgspec.json.decode(body, type=_Named).model[:_MAX_NAME]
    except (msgspec.DecodeError, ValueError, RecursionError):
        return ""


async def _read(request: Request) -> bytes:
    """Of a body that is too large, just enough for the replica to refuse it."""
    data = bytearray()
    async for piece in request.stream():
        data += piece
        if len(data) > MAX_BODY_BYTES:
            break
    return bytes(data[: MAX_BODY_BYTES + 1])
