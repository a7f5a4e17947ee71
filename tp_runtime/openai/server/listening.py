"""The socket, and uvicorn on it."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import ipaddress
import resource
import signal
import socket

import uvicorn

from tp_plugins.errors import ConfigError
from tp_runtime.frontend.async_llm import AsyncLLM
from tp_runtime.logger import log
from tp_runtime.openai.server.app import make_app
from tp_runtime.openai.server.connections import IDLE_SECONDS
from tp_runtime.openai.server.settings import Settings
from tp_runtime.openai.server.state import ServingState

_GRACE_SECONDS = 5  # after the drain timeout, for clients to read their errors
_TICKS_A_SECOND = 10  # uvicorn's


class Server(uvicorn.Server):
    """There is no access log, because a client may put its key or its prompt in the URL."""

    def __init__(self, llm: AsyncLLM, settings: Settings) -> None:
        app = make_app(llm, settings)
        self.serving: ServingState = app.state.serving
        self._drain_timeout, self._should_reload = settings.drain_timeout, False
        config = uvicorn.Config(
            app, http=self.serving.connections.protocol(), loop="asyncio", lifespan="off", ws="none",
            log_level="warning", access_log=False, server_header=False, timeout_keep_alive=IDLE_SECONDS,
        )  # fmt: skip
        super().__init__(config)

    def handle_hangup(self, *signal_and_frame: object) -> None:
        self._should_reload = True

    async def on_tick(self, counter: int) -> bool:
        if self._should_reload:
            self._should_reload = False
            await self.serving.reload_tenants()
        if not counter % _TICKS_A_SECOND:
            self.serving.connections.close_overdue()
        return await super().on_tick(counter) or self.serving.engine.core_client.failed.done()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        failed = self.serving.engine.core_client.failed.done()
        timeout = 0 if failed else self._drain_timeout
        self.config.timeout_graceful_shutdown = timeout + _GRACE_SECONDS
        log.info("Shutting down: %d sequences get %d s to finish", self.serving.queue.total, timeout)
        if not failed:  # or they have their error already
            asyncio.get_running_loop().call_later(timeout, self.serving.abort_all)
        await super().shutdown(sockets)


def bind(host: str, port: int) -> socket.socket:
    """Done before the model loads, so that a port in use is found at once. Connections are refused until `serve`."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with contextlib.ExitStack() as stack:
            listener = stack.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            stack.pop_all()
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot listen on {host} port {port}: {error}") from error
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


async def serve(llm: AsyncLLM, settings: Settings, listener: socket.socket) -> None:
    """Returns after SIGTERM or SIGINT, once the requests that were accepted have ended.

    If the ranks can never serve again, it raises the cause.
    """
    with contextlib.suppress(ValueError, OSError):  # each stream is an open file
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    server = Server(llm, settings)
    if settings.tenants:
        signal.signal(signal.SIGHUP, server.handle_hangup)
    gc.freeze()  # a full collection over torch and transformers would pause every stream
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)  # uvicorn raises the signal again when it has drained
    try:
        listener.listen(server.config.backlog)
    except OSError as error:
        raise ConfigError(f"cannot listen on {url_of(listener)}: {error}") from error
    if server.serving.accounts.is_open and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        log.warning("There is no API key, so anyone who can reach this machine can use the server")
    if settings.tenants and settings.api_key is None:
        log.warning("There is no API key beside the tenants' keys, so nobody can read /metrics")
    log.info("Serving %s at %s", settings.base_names[0], url_of(listener))
    await server.serve([listener])
    if (failed := llm._engine.core_client.failed).done():
        raise failed.result()
