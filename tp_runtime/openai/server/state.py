"""What all HTTP requests share, and how much of it each tenant may have."""

from __future__ import annotations

import asyncio
import functools
import math
from typing import TYPE_CHECKING

from tp_plugins.errors import ConfigError
from tp_runtime.core.tenant import Tenant
from tp_runtime.frontend.llm_engine import LLMEngine
from tp_runtime.logger import log
from tp_runtime.openai.protocol.errors import ApiError
from tp_runtime.openai.server.accounts import Account, Accounts
from tp_runtime.openai.server.connections import Connections, connection_limit
from tp_runtime.openai.server.dispatcher import LoopDispatcher
from tp_runtime.openai.server.metrics import Metrics
from tp_runtime.openai.server.settings import Settings
from tp_runtime.openai.server.shares import Claim, Shares
from tp_runtime.openai.server.threads import TenantThreads
from tp_runtime.openai.server.visible_models import VisibleModels

if TYPE_CHECKING:
    from tp_runtime.openai.server.serving import ServingRequest

_MAX_HELD_BYTES = 4 << 30  # in bodies and replies


class ServingState:
    """It belongs to the event loop."""

    def __init__(self, engine: LLMEngine, settings: Settings) -> None:
        self.engine, self.settings = engine, settings
        self.accounts = Accounts(settings.api_key, settings.tenants, settings.base_names)
        self.connections = Connections(connection_limit(settings.max_queue))
        self.requests: set[ServingRequest] = set()
        self.paused = False  # new requests wait

        self.queue = self._shares(settings.max_queue, f"the queue of {settings.max_queue} sequences is full")
        self.open_requests = self._shares(self.connections.limit // 2, "too many requests are open")
        self.memory = self._shares(_MAX_HELD_BYTES, "too many bytes of bodies and replies are in transit")
        self.parsers = TenantThreads("bodies", each=1, rest=4)
        self.workers = TenantThreads("prompts", each=2)

        self.metrics = Metrics(engine, self.queue)
        self._list_tenants()

    @functools.cached_property
    def dispatcher(self) -> LoopDispatcher:
        return LoopDispatcher()

    def models(self, account: Account) -> VisibleModels:
        return VisibleModels(self.engine, self.settings, account)

    def tenant(self, account: Account, model: str) -> Tenant:
        """With no tenants file, each adapter is a tenant and the base model is one."""
        if self.settings.tenants:
            return account.tenant
        return Tenant("" if model in self.settings.base_names else model)

    def admit(self, account: Account, tenant: Tenant, sequences: int) -> Claim:
        if account.max_sequences and self.queue.held_by(tenant.name) + sequences > account.max_sequences:
            message = (
                f"this key may have {account.max_sequences} unfinished sequences, and the request adds {sequences}"
            )
            raise ApiError(message, 429, "rate_limit_exceeded")
        if sequences > (capacity := self.queue.capacity):
            raise ApiError(f"the request has {sequences} sequences, and the queue holds {capacity}", param="n")
        return Claim(self.queue, tenant).take(sequences)

    def abort_all(self) -> None:
        for request in list(self.requests):
            request.fail(ApiError("the server is shutting down, and its drain timeout has passed", 503, "unavailable"))

    async def reload_tenants(self) -> None:
        try:
            await asyncio.to_thread(self.accounts.reload)
        except ConfigError as error:
            log.error("The tenants stay as they were: %s", error)
        else:
            self._list_tenants()
            log.info("Read %d tenants from %s", len(self.accounts.tenants), self.accounts.path)

    def _list_tenants(self) -> None:
        if self.settings.tenants:
            self.metrics.set_tenants({account.tenant.name for account in (Account(), *self.accounts.tenants)})

    def _shares(self, capacity: int, refusal: str) -> Shares:
        """A file bounds the number of tenants. Without one, any name that a client sends is a tenant."""
        return Shares(capacity, refusal, math.inf if self.settings.tenants else 2 * capacity)
