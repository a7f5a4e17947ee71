"""What every request passes through: the key, its claims on what tenants share, and the shape of errors."""

from __future__ import annotations

import contextlib
import traceback

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tp_plugins.errors import TpRuntimeError
from tp_runtime.logger import log
from tp_runtime.openai.protocol.errors import ApiError
from tp_runtime.openai.server.accounts import Account
from tp_runtime.openai.server.responses import error_response, refusal_for
from tp_runtime.openai.server.shares import Claim
from tp_runtime.openai.server.state import ServingState

_PROBES = ("/health", "/ready", "/live")
_PIECE_BYTES = 64 << 10


class Guard:
    """A route finds the key's `account` in the request's state, and the `memory` that the request has claimed."""

    def __init__(self, app: ASGIApp, serving: ServingState) -> None:
        self._app, self._serving = app, serving

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        begun, state = False, scope["state"]

        async def counting(message: Message) -> None:
            nonlocal begun
            if not begun:
                begun, route = True, getattr(scope.get("route"), "path", "other")
                self._serving.metrics.responses.labels(route, message["status"]).inc()
            if len(message.get("body", b"")) > _PIECE_BYTES and "memory" in state:
                await _send_in_pieces(message, send, state["memory"])
            else:
                await send(message)

        try:
            with contextlib.ExitStack() as stack:
                self._admit(scope, stack)
                await self._app(scope, receive, counting)
            return
        except ClientDisconnect:
            return
        except TpRuntimeError as error:
            refusal = refusal_for(state.get("account"), error)
        except Exception as error:  # its text may quote a prompt, so only its type and place are logged
            log.error("%s in the server\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
            refusal = ApiError("the server failed; its log says where", 500, "internal_error")
        if not begun:
            await error_response(refusal)(scope, receive, counting)

    def _admit(self, scope: Scope, stack: contextlib.ExitStack) -> None:
        """Probes and scrapes are never refused for load."""
        serving, state = self._serving, scope["state"]
        serving.connections.count_requests(state["transport"], 0)
        if scope["path"] in _PROBES:
            return
        state["account"] = account = self._authenticate(scope)
        if scope["path"] != "/metrics":
            stack.enter_context(Claim(serving.open_requests, account.tenant).take(1))
            state["memory"] = stack.enter_context(Claim(serving.memory, account.tenant).take(0))
        elif not account.is_operator:
            raise ApiError("a tenant's key cannot read /metrics", 403, "forbidden")
        stack.enter_context(serving.connections.in_use(state["transport"]))

    def _authenticate(self, scope: Scope) -> Account:
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        if account := self._serving.accounts.find(key.strip() if scheme.lower() == "bearer" else ""):
            return account
        raise ApiError("the API key is missing or wrong; send it as a bearer token", 401, "invalid_api_key")


async def _send_in_pieces(message: Message, send: Send, memory: Claim) -> None:
    """uvicorn would buffer it whole and end the request, and then nobody would answer for the bytes."""
    body = message["body"]
    memory.add(len(body))
    for start in range(0, len(body), _PIECE_BYTES):
        more = start + _PIECE_BYTES < len(body) or message.get("more_body", False)
        await send({"type": "http.response.body", "body": body[start : start + _PIECE_BYTES], "more_body": more})
    memory.add(-len(body))
