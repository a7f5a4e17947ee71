"""`tp-runtime bench`"""

from __future__ import annotations

import asyncio
import dataclasses
import inspect
import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from tp_plugins.errors import ConfigError
from tp_runtime.cli.serve import ApiKey
from tp_runtime.cli.shared import ModelArguments, with_model_arguments
from tp_runtime.logger import log
from tp_runtime.openai.server.settings import api_key_from

if TYPE_CHECKING:
    from tp_runtime.benchmarking.traffic import Client
    from tp_runtime.benchmarking.workloads import Workload

_DEFAULT_WORKLOADS = ("single", "chat", "bulk")
_KINDS = ("lora", "dora", "none")
_HIDDEN_SIZE, _DTYPE = 4096, "bfloat16"  # Llama-3.1-8B's, for --collectives with no MODEL


def _model_is_optional(command: Callable[..., None]) -> Callable[..., None]:
    parameters = inspect.signature(command).parameters.values()
    changed = [one.replace(default="") if one.name == "model" else one for one in parameters]
    command.__signature__ = inspect.Signature(changed)  # type: ignore[attr-defined]
    return command


@_model_is_optional
@with_model_arguments
def bench(
    arguments: ModelArguments,
    workload: Annotated[
        list[str] | None,
        typer.Option(help="single, chat, bulk, long, deep, rollout, live or rush; by default the first three."),
    ] = None,
    kind: Annotated[
        list[str] | None, typer.Option(help="lora, dora or none; by default dora. May be repeated.")
    ] = None,
    num_adapters: Annotated[
        int, typer.Option(min=1, help="Random adapters to make, unless --adapter gives some.")
    ] = 32,
    rank: Annotated[int, typer.Option(min=1, help="The rank of the random adapters.")] = 16,
    repeats: Annotated[int, typer.Option(min=1)] = 3,
    requests: Annotated[int | None, typer.Option(min=1, help="Requests in a run, in place of the workload's.")] = None,
    url: Annotated[
        str | None, typer.Option(help="Drive the server there, with its adapters or with the one that MODEL names.")
    ] = None,
    rate: Annotated[
        float | None, typer.Option(min=0.001, help="With --url, arrivals a second; by default the workload's.")
    ] = None,
    api_key: ApiKey = None,
    collectives: Annotated[
        bool, typer.Option("--collectives", help="Check and time both kinds of all-reduce instead. MODEL is optional.")
    ] = False,
) -> None:
    """Measure output tokens a second, and print a JSON line for each workload and kind of adapter."""
    from tp_runtime.benchmarking.adapters import load_random_adapters
    from tp_runtime.benchmarking.offline import measure, measure_streams
    from tp_runtime.benchmarking.traffic import Client
    from tp_runtime.benchmarking.workloads import WORKLOADS

    if collectives:
        if workload or kind or requests or url or rate or arguments.adapter:
            raise ConfigError("--collectives runs no requests, so it takes no workload, adapter or --url")
        return _compare_collectives(arguments)
    for flag, given, choices in (("--workload", workload, WORKLOADS), ("--kind", kind, _KINDS)):
        for name in set(given or ()) - set(choices):
            raise ConfigError(f"{flag} is one of {', '.join(choices)}, not {name!r}")
    workloads = {
        name: dataclasses.replace(WORKLOADS[name], requests=requests or WORKLOADS[name].requests)
        for name in workload or _DEFAULT_WORKLOADS
    }
    if rate is not None and not math.isfinite(rate):
        rate = None
    if url is not None:
        if arguments.given or arguments.adapter or set(kind or ()) - {"none"}:
            raise ConfigError("with --url, the server's own command line sets the runtime's options and the adapters")
        client = Client(url, api_key_from(api_key))
        base, adapters = asyncio.run(client.models())
        models = [arguments.model] if arguments.model else adapters[:num_adapters] if adapters and not kind else [base]
        return _drive(client, workloads, models, set(adapters), rate, repeats)
    if not arguments.model or rate:
        raise ConfigError("--rate needs --url" if rate else "give a MODEL to start, or the --url of a running server")
    arguments.check()
    start = time.perf_counter()
    with arguments.open() as llm:
        log.info("Started in %.1f s", time.perf_counter() - start)
        for label in ["given"] if arguments.adapter else kind or ["dora"]:
            adapters = list(arguments.adapters())
            if label in ("lora", "dora"):
                adapters = load_random_adapters(llm, num_adapters, rank, dora=label == "dora")
            for name, sizes in workloads.items():
                row = {"workload": name, "kind": label, "adapters": len(sizes.adapters_used(adapters))}
                if sizes.rate or name == "deep":
                    row |= measure_streams(llm, sizes, adapters, repeats)
                else:
                    row["tokens_per_second"] = round(measure(llm, sizes, adapters, repeats), 1)
                print(json.dumps(row), flush=True)
            for name in adapters:
                llm.unload_adapter(name)


def _compare_collectives(arguments: ModelArguments) -> None:
    from tp_runtime.benchmarking.collectives import compare, recommend
    from tp_runtime.checkpoints import Checkpoint
    from tp_runtime.executor.launchers import with_mpi_size
    from tp_runtime.options import Options

    options, hidden_size, dtype = with_mpi_size(Options.parse(arguments.given)), _HIDDEN_SIZE, _DTYPE
    if arguments.model:  # only its config.json
        config = Checkpoint.open(arguments.model, True, options.revision, options.hf_overrides).config
        hidden_size, dtype = config.hidden_size, config.dtype
    dtype = dtype if options.dtype == "auto" else options.dtype
    compared = compare(options, hidden_size, dtype)
    for size in compared.sizes:
        print(json.dumps(msgspec.structs.asdict(size)))
    print(recommend(compared, dtype))


def _drive(
    client: Client, workloads: Mapping[str, Workload], models: Sequence[str], adapters: set[str], rate: float | None,
    repeats: int,
) -> None:  # fmt: skip
    for name, sizes in workloads.items():
        figures = asyncio.run(client.measure(sizes, models, rate or math.inf, repeats))
        used = len(adapters.intersection(sizes.adapters_used(models)))
        row = {"workload": name, "adapters": used, "requests": sizes.requests, "rate": rate or sizes.rate}
        print(json.dumps(row | figures), flush=True)
