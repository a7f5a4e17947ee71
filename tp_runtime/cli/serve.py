"""`tp-runtime serve`"""

from __future__ import annotations

import asyncio
import signal
from pathlib import Path
from typing import Annotated

import typer

from tp_plugins.errors import ConfigError
from tp_runtime.cli.batch import ServedNames, SplitReasoning
from tp_runtime.cli.shared import ModelArguments, with_model_arguments
from tp_runtime.openai.server.settings import DRAIN_TIMEOUT, KEY_VARIABLE, MAX_QUEUE, Settings, api_key_from

ApiKey = Annotated[str | None, typer.Option(help=f"The server's key. [default: ${KEY_VARIABLE}]", show_default=False)]


@with_model_arguments
def serve(
    arguments: ModelArguments,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: ApiKey = None,
    tenants: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Tenants' keys, models and weights, in TOML. SIGHUP reloads it.")
    ] = None,
    served_model_name: ServedNames = None,
    split_reasoning: SplitReasoning = False,
    enable_adapter_loading: Annotated[
        bool, typer.Option("--enable-adapter-loading", help="Let clients load and unload adapters from --adapter-dir.")
    ] = False,
    enable_trainer_routes: Annotated[
        bool, typer.Option("--enable-trainer-routes", help="Let the operator pause the server and put it to sleep.")
    ] = False,
    max_queue: Annotated[
        int, typer.Option(min=1, help="The most unfinished sequences, running ones included. More get a 429.")
    ] = MAX_QUEUE,
    drain_timeout: Annotated[
        int, typer.Option(min=1, help="Seconds that requests get to finish after SIGTERM.")
    ] = DRAIN_TIMEOUT,
) -> None:
    """Serve OpenAI's API, in which the name of the model picks the adapter."""
    from tp_runtime.frontend.async_llm import AsyncLLM
    from tp_runtime.openai.protocol.models import base_names
    from tp_runtime.openai.server.accounts import Accounts

    try:
        from tp_runtime.openai.server import listening
    except ModuleNotFoundError as error:
        raise ConfigError(f"the server needs {error.name}: pip install 'tp-runtime[serve]'") from None
    if arguments.given.get("launcher") == "mpi":
        raise ConfigError("--launcher mpi is for generate and batch; the server needs Ray to replace ranks")
    adapter_dir = arguments.given.get("adapter_dir")
    if enable_adapter_loading and not adapter_dir:
        raise ConfigError("--enable-adapter-loading needs --adapter-dir, the folder that clients may load from")
    adapters = arguments.adapters()
    settings = Settings(
        base_names=base_names(arguments.model, served_model_name, adapters),
        api_key=api_key_from(api_key),
        tenants=tenants and tenants.expanduser(),
        split_reasoning=split_reasoning,
        trainer_routes=enable_trainer_routes,
        max_queue=max_queue,
        drain_timeout=drain_timeout,
        loadable=Path(adapter_dir) if enable_adapter_loading and adapter_dir else None,
    )
    if settings.tenants:
        Accounts(settings.api_key, settings.tenants, settings.base_names)  # finds a bad file before the model loads
        signal.signal(signal.SIGHUP, lambda number, frame: None)  # the file is read again once it has

    async def run(llm: AsyncLLM) -> None:
        async with llm:
            for name, path in adapters.items():
                await llm.load_adapter(name, path, replace=True)  # it may be in --adapter-dir too
            await listening.serve(llm, settings, listener)

    with listening.bind(host, port) as listener:
        arguments.check()
        asyncio.run(run(AsyncLLM(arguments.model, **arguments.given)))
