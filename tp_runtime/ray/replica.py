"""A Serve replica: an `AsyncLLM` and the server's application. torch is imported only where it runs."""

from __future__ import annotations

import asyncio
import dataclasses
import gc
from collections.abc import AsyncIterator
from typing import Any

from ray import serve
from starlette.types import Message, Scope

import tp_runtime
from tp_runtime.openai.server.settings import Settings, api_key_from


class LLMServer:
    def __init__(self, model: str, options: dict[str, Any], adapters: dict[str, str], settings: Settings) -> None:
        from tp_runtime.openai.protocol.models import base_names
        from tp_runtime.openai.server.accounts import Accounts
        from tp_runtime.openai.server.app import make_app

        self._settings = settings = dataclasses.replace(
            settings,
            base_names=base_names(model, settings.base_names, adapters),
            api_key=api_key_from(settings.api_key),
            tenants=settings.tenants and settings.tenants.expanduser(),
        )
        self._tenants_stamp = self._stamp_tenants()
        Accounts(settings.api_key, settings.tenants, settings.base_names)  # finds a bad file before the model loads
        self._llm = tp_runtime.AsyncLLM(model, **{"progress": False, **options})
        self._engine = self._llm._engine
        for name, source in adapters.items():
            self._engine.adapter_registry.load(name, source, replace=True)  # it may be in `adapter_dir` too
        self._app = make_app(self._llm, settings)
        gc.freeze()  # a full collection over torch and transformers would pause every stream

    async def respond(self, scope: Scope, body: bytes) -> AsyncIterator[Message]:
        """The application's ASGI messages for one request. Cancelling this aborts the request."""
        received: asyncio.Queue[Message] = asyncio.Queue()
        sent: asyncio.Queue[Any] = asyncio.Queue(1)  # while it is full, a stream's tokens gather into one message
        received.put_nowait({"type": "http.request", "body": body})

        async def run() -> None:
            try:
                # The connection is that of Serve's proxy, so there is no transport to watch.
                await self._app({**scope, "state": {"transport": None}}, received.get, sent.put)
            except Exception as error:
                await sent.put(error)
            else:
                await sent.put(None)

        task = asyncio.create_task(run())
        try:
            while (message := await sent.get()) is not None:
                if isinstance(message, Exception):
                    raise message
                yield message
        finally:
            task.cancel()

    async def scrape(self) -> tuple[str, list[Any]]:
        """The replica's id, and its families of metrics."""
        return serve.get_replica_context().replica_id.unique_id, list(
            self._app.state.serving.metrics.registry.collect()
        )

    async def check_health(self) -> None:
        """A replica that is replacing its ranks is healthy, since its requests go on. Serve replaces one that gave up.

        No signal reaches a replica, so this also reads a tenants file that has changed.
        """
        if (failed := self._engine.core_client.failed).done():
            raise failed.result()
        if (stamp := self._stamp_tenants()) != self._tenants_stamp:
            self._tenants_stamp = stamp
            await self._app.state.serving.reload_tenants()

    async def record_routing_stats(self) -> dict[str, Any]:
        held = self._engine.adapter_registry.resident_names()
        return {"ready": self._engine.core_client.ready, "models": [*self._settings.base_names, *sorted(held)]}

    async def __del__(self) -> None:
        """Serve awaits it once the replica has drained."""
        if hasattr(self, "_llm"):
            await self._llm.close()

    def _stamp_tenants(self) -> tuple[int, int, int] | None:
        try:
            status = self._settings.tenants and self._settings.tenants.stat()
        except OSError:
            return None  # reading it will say why
        return (status.st_ino, status.st_mtime_ns, status.st_size) if status else None
