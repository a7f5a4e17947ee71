"""The routes."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from tp_runtime import __version__
from tp_runtime.frontend.async_llm import AsyncLLM
from tp_runtime.openai.protocol.errors import ApiError
from tp_runtime.openai.protocol.models import Models
from tp_runtime.openai.protocol.parsing import Body
from tp_runtime.openai.protocol.routes import ROUTES, AnyBody
from tp_runtime.openai.protocol.tokenization import DetokenizeBody, TokenizeBody, detokenize, tokenize, tokenizer_info
from tp_runtime.openai.server.accounts import Account
from tp_runtime.openai.server.adapter_routes import AdapterRoutes, LoadBody, UnloadBody
from tp_runtime.openai.server.guard import Guard
from tp_runtime.openai.server.reading import read_body
from tp_runtime.openai.server.responses import ServingResponse, json_response
from tp_runtime.openai.server.settings import Settings
from tp_runtime.openai.server.state import ServingState
from tp_runtime.openai.server.trainer_routes import TRAINER_PATHS, trainer_routes

Handler = Callable[[Account, Any], Awaitable[Response]]


def make_app(llm: AsyncLLM, settings: Settings) -> FastAPI:
    app = FastAPI(title="tp-runtime", version="1", docs_url=None, redoc_url=None)
    app.state.serving = serving = ServingState(llm._engine, settings)
    app.add_middleware(Guard, serving=serving)
    app.add_exception_handler(HTTPException, _no_route)
    _add_status(app, serving)
    _add_models(app, serving)
    if settings.trainer_routes:
        app.include_router(trainer_routes(llm, serving))

    async def complete(account: Account, body: AnyBody) -> Response:
        """Generate with the base model or the adapter that `model` names."""
        return ServingResponse(serving, account, body.generation())

    handlers: dict[str, tuple[type[Body], Handler]] = {path: (kind, complete) for path, kind in ROUTES.items()}
    handlers["/tokenize"] = TokenizeBody, _blocking(serving, tokenize)
    handlers["/detokenize"] = DetokenizeBody, _blocking(serving, detokenize)
    if settings.loadable:
        adapters = AdapterRoutes(llm, serving, settings.loadable)
        handlers["/v1/load_lora_adapter"] = LoadBody, adapters.load
        handlers["/v1/unload_lora_adapter"] = UnloadBody, adapters.unload
    _add_posts(app, serving, handlers)
    return app


def _add_status(app: FastAPI, serving: ServingState) -> None:
    client = serving.engine.core_client

    def add_probe(path: str, holds: Callable[[], bool], meaning: str, problem: str) -> None:
        async def probe() -> Response:
            if not holds():
                raise ApiError(problem, 503, "unavailable")
            return json_response({"status": "ok"})

        app.get(path, name=path[1:], description=f"200 {meaning}, else 503.")(probe)
        app.head(path, include_in_schema=False)(probe)

    add_probe("/health", lambda: client.healthy, "while every rank is up", "ranks are down or recovering")
    add_probe("/ready", lambda: client.ready, "while some group can serve", "no group is up and awake")
    add_probe("/live", lambda: not client.failed.done(), "while it may yet serve", "the ranks cannot be replaced")

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(generate_latest(serving.metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _add_models(app: FastAPI, serving: ServingState) -> None:
    started, base = int(time.time()), serving.settings.base_names

    def card(models: Models, name: str) -> dict[str, Any]:
        return {
            "id": name, "object": "model", "created": started, "owned_by": "tp-runtime",
            "parent": models.adapter(name) and (models.base or base)[0], "max_model_len": serving.engine.max_model_len,
        }  # fmt: skip

    def cards(models: Models) -> dict[str, Any]:
        return {"object": "list", "data": [card(models, name) for name in models.names()]}

    def find(models: Models, name: str) -> dict[str, Any]:
        if name not in models.names():
            raise models.not_found(name)
        return card(models, name)

    @app.get("/v1/models")
    async def list_models(request: Request) -> Response:
        """The base model and the adapters."""
        return await _answer(serving, request.state.account, None, cards)

    @app.get("/v1/models/{name:path}")
    async def get_model(request: Request, name: str) -> Response:
        return await _answer(serving, request.state.account, None, find, name)

    @app.get("/tokenizer_info", description=tokenizer_info.__doc__)
    async def get_tokenizer_info(request: Request, model: str = "") -> Response:
        return await _answer(serving, request.state.account, model, tokenizer_info, model)


def _blocking(serving: ServingState, function: Callable[[Models, Any], Any]) -> Handler:
    async def handle(account: Account, body: Any) -> Response:
        return await _answer(serving, account, body.model, function, body)

    handle.__doc__ = function.__doc__
    return handle


async def _answer(
    serving: ServingState, account: Account, model: str | None, function: Callable[..., Any], *arguments: Any
) -> Response:
    """Call a blocking function with the models that the key sees, on the threads of the tenant."""
    tenant = account.tenant if model is None else serving.tenant(account, model)
    return await serving.workers.run(tenant, lambda: json_response(function(serving.models(account), *arguments)))


def _add_posts(app: FastAPI, serving: ServingState, handlers: dict[str, tuple[type[Body], Handler]]) -> None:
    """The bodies are msgspec's, so their parsing and their schemas are supplied here and not by FastAPI."""
    kinds = [kind for kind, _ in handlers.values()]
    schemas, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    for (path, (kind, handle)), schema in zip(handlers.items(), schemas, strict=True):
        extra = {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
        app.post(path, description=handle.__doc__, openapi_extra=extra)(_endpoint(serving, kind, handle))
    described = app.openapi()
    described["components"]["schemas"] |= components
    app.openapi = lambda: described  # type: ignore[method-assign]


def _endpoint(serving: ServingState, kind: type[Body], handle: Handler) -> Callable[..., Awaitable[Response]]:
    async def post(request: Request) -> Response:
        return await handle(request.state.account, await read_body(serving, request, kind))

    return post


async def _no_route(request: Request, error: Any) -> Response:
    message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
    if error.status_code == 404 and request.scope["path"].endswith("load_lora_adapter"):
        message += "; the server was started without --enable-adapter-loading"
    elif error.status_code == 404 and request.scope["path"] in TRAINER_PATHS:
        message += "; the server was started without --enable-trainer-routes"
    elif request.scope["path"] == "/init_weight_transfer_engine":
        message += "; the model's own weights cannot change, so train an adapter that TRL syncs alone: a plain LoRA"
    return json_response(ApiError(message, error.status_code, "no_route").body(), error.status_code, error.headers)
