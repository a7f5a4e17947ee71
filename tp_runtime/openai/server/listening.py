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
from tp_runtime.openai.server.settings import Settings

_KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep idle connections, so that they close first
_GRACE_SECONDS = 5  # after the drain timeout, for clients to read their errors


class Server(uvicorn.Server):
    """There is no access log, because a client may put its key or its prompt in the URL."""

    def __init__(self, llm: AsyncLLM, settings: Settings) -> None:
        app = make_app(llm, settings)
        self._serving, self._drain_timeout = app.state.serving, settings.drain_timeout
        config = uvicorn.Config(
            app, lifespan="off", ws="none", log_level="warning", access_log=False, server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS, timeout_graceful_shutdown=self._drain_timeout + _GRACE_SECONDS,
        )  # fmt: skip
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("Shutting down: %d sequences get %d s to finish", self._serving.accepted, self._drain_timeout)
        asyncio.get_running_loop().call_later(self._drain_timeout, self._serving.abort_all)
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
    """Returns after SIGTERM or SIGINT, once the requests that were accepted have ended."""
    server = Server(llm, settings)
    with contextlib.suppress(ValueError, OSError):  # each stream is an open file
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    gc.freeze()  # a full collection over torch and transformers would pause every stream
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)  # uvicorn raises the signal again when it has drained
    try:
        listener.listen(server.config.backlog)
    except OSError as error:
        raise ConfigError(f"cannot listen on {url_of(listener)}: {error}") from error
    if settings.api_key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        log.warning("There is no API key, so anyone who can reach this machine can use the server")
    log.info("Serving %s at %s", settings.base_names[0], url_of(listener))
    await server.serve([listener])
