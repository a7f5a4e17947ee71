"""The routes."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from tp_runtime.frontend.async_llm import AsyncLLM
from tp_runtime.openai.protocol.bodies import ROUTES, ChatBody, CompletionBody
from tp_runtime.openai.protocol.errors import ApiError
from tp_runtime.openai.protocol.models import Models
from tp_runtime.openai.protocol.parsing import Body, parse_object
from tp_runtime.openai.server.adapter_routes import AdapterRoutes, LoadBody, UnloadBody
from tp_runtime.openai.server.guard import Guard, read_body
from tp_runtime.openai.server.metrics import Metrics
from tp_runtime.openai.server.responses import ServingResponse, json_response
from tp_runtime.openai.server.serving import ServingState
from tp_runtime.openai.server.settings import Settings

_SMALL_BODY = 64 << 10  # larger ones are parsed on another thread, so that streams keep flowing
Handlers = dict[str, tuple[type[Body], Callable[[Any], Awaitable[Response]]]]


def make_app(llm: AsyncLLM, settings: Settings) -> FastAPI:
    engine, started = llm._engine, int(time.time())
    models, metrics = Models(engine, settings.base_names), Metrics(engine)
    serving = ServingState(models, metrics, settings.max_queue)
    app = FastAPI(title="tp-runtime", version="1", docs_url=None, redoc_url=None)
    app.state.serving = serving
    app.add_middleware(Guard, api_key=settings.api_key, metrics=metrics)
    app.add_exception_handler(HTTPException, _no_route)

    def card(name: str) -> dict[str, Any]:
        return {
            "id": name, "object": "model", "created": started, "owned_by": "tp-runtime",
            "parent": models.adapter(name) and models.base[0], "max_model_len": engine.max_model_len,
        }  # fmt: skip

    @app.api_route("/health", methods=["HEAD"], include_in_schema=False)
    @app.get("/health")
    async def health() -> Response:
        """200 while every rank is up, else 503."""
        if not all(core.healthy for core in engine.core_client.cores):
            raise ApiError("ranks are down or recovering", 503, "unavailable")
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    def list_models() -> Response:
        """The base model and the adapters."""
        return json_response({"object": "list", "data": list(map(card, models.names()))})

    @app.get("/v1/models/{name:path}")
    def get_model(name: str) -> Response:
        if name not in models.names():
            raise models.not_found(name)
        return json_response(card(name))

    async def complete(body: CompletionBody | ChatBody) -> Response:
        """Generate with the base model or the adapter that `model` names."""
        return ServingResponse(serving, body)

    handlers: Handlers = {path: (kind, complete) for path, kind in ROUTES.items()}
    if settings.loadable:
        adapters = AdapterRoutes(llm, settings, settings.loadable)
        handlers["/v1/load_lora_adapter"] = LoadBody, adapters.load
        handlers["/v1/unload_lora_adapter"] = UnloadBody, adapters.unload
    _add_posts(app, handlers)
    return app


def _add_posts(app: FastAPI, handlers: Handlers) -> None:
    """The bodies are msgspec's, so their parsing and their schemas are supplied here and not by FastAPI."""
    kinds = [kind for kind, _ in handlers.values()]
    schemas, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    for (path, (kind, handle)), schema in zip(handlers.items(), schemas, strict=True):
        extra = {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
        app.post(path, description=handle.__doc__, openapi_extra=extra)(_endpoint(kind, handle))
    described = app.openapi()
    described["components"]["schemas"] |= components
    app.openapi = lambda: described  # type: ignore[method-assign]


def _endpoint(kind: type[Body], handle: Callable[[Any], Awaitable[Response]]) -> Callable[..., Awaitable[Response]]:
    def parse(data: bytes) -> Body:
        return kind.parse(parse_object(data))

    async def post(request: Request) -> Response:
        data = await read_body(request)
        return await handle(parse(data) if len(data) < _SMALL_BODY else await asyncio.to_thread(parse, data))

    return post


async def _no_route(request: Request, error: Any) -> Response:
    message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
    if error.status_code == 404 and request.scope["path"].endswith("load_lora_adapter"):
        message += "; the server was started without --enable-adapter-loading"
    return json_response(ApiError(message, error.status_code, "no_route").body(), error.status_code, error.headers)
