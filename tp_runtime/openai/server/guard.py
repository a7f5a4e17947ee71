"""What every request passes through: the key, the limit on its size, and the shape of errors."""

from __future__ import annotations

import hashlib
import hmac
import traceback

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tp_plugins.errors import TpRuntimeError
from tp_runtime.logger import log
from tp_runtime.openai.protocol.errors import ApiError
from tp_runtime.openai.protocol.parsing import MAX_BODY_BYTES
from tp_runtime.openai.server.metrics import Metrics
from tp_runtime.openai.server.responses import error_response


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics
        self._key = None if api_key is None else _digest(api_key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        begun = False

        async def counting(message: Message) -> None:
            nonlocal begun
            if not begun:
                begun = True
                self._metrics.responses.labels(getattr(scope.get("route"), "path", "other"), message["status"]).inc()
            await send(message)

        try:
            self._check_key(scope)
            await self._app(scope, receive, counting)
            return
        except ClientDisconnect:
            return
        except TpRuntimeError as error:
            refusal = ApiError.of(error)
        except Exception as error:  # its text may quote a prompt, so only its type and place are logged
            log.error("%s in the server\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
            refusal = ApiError("the server failed; its log says where", 500, "internal_error")
        if not begun:
            await error_response(refusal)(scope, receive, counting)

    def _check_key(self, scope: Scope) -> None:
        if self._key is None or scope["path"] == "/health":
            return
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        if not hmac.compare_digest(_digest(key.strip()), self._key) or scheme.lower() != "bearer":
            raise ApiError("the API key is missing or wrong; send it as a bearer token", 401, "invalid_api_key")


async def read_body(request: Request) -> bytes:
    too_large = ApiError(f"the body is larger than {MAX_BODY_BYTES >> 20} MiB", 413, "too_large")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    async for piece in request.stream():
        data += piece
        if len(data) > MAX_BODY_BYTES:
            raise too_large
    return bytes(data)


def _digest(key: str) -> bytes:
    """Digests have one length, so the time of a comparison does not give away the key's."""
    return hashlib.sha256(key.encode()).digest()
