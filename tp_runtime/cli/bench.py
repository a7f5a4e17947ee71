"""`tp-runtime bench`"""

from __future__ import annotations

import json
import time
from typing import Annotated

import typer

from tp_plugins.errors import ConfigError
from tp_runtime.cli.shared import ModelArguments, with_model_arguments
from tp_runtime.progress import log
from tp_runtime.workloads import WORKLOADS, load_random_adapters, measure

_KINDS = ("lora", "dora", "none")


@with_model_arguments
def bench(
    arguments: ModelArguments,
    workload: Annotated[list[str] | None, typer.Option(help="single, chat or bulk; by default all three.")] = None,
    kind: Annotated[
        list[str] | None, typer.Option(help="lora, dora or none; by default dora. May be repeated.")
    ] = None,
    num_adapters: Annotated[
        int, typer.Option(min=1, help="Random adapters to make, unless --adapter gives some.")
    ] = 32,
    rank: Annotated[int, typer.Option(min=1, help="The rank of the random adapters.")] = 16,
    repeats: Annotated[int, typer.Option(min=1)] = 3,
) -> None:
    """Measure output tokens a second, and print a JSON line for each workload and kind of adapter."""
    for flag, given, known in (("--workload", workload, WORKLOADS), ("--kind", kind, _KINDS)):
        for name in set(given or ()) - set(known):
            raise ConfigError(f"{flag} is one of {', '.join(known)}, not {name!r}")
    start = time.perf_counter()
    with arguments.open(enable_prefix_caching=False) as llm:
        log.info("Started in %.1f s", time.perf_counter() - start)
        for one in ["given"] if arguments.adapter else kind or ["dora"]:
            adapters = list(arguments.adapters())
            if one in ("lora", "dora"):
                adapters = load_random_adapters(llm, num_adapters, rank, dora=one == "dora")
            for name in workload or WORKLOADS:
                rate = measure(llm, WORKLOADS[name], adapters, repeats)
                used = min(len(adapters), WORKLOADS[name].requests)
                row = {"workload": name, "kind": one, "adapters": used, "tokens_per_second": round(rate, 1)}
                print(json.dumps(row), flush=True)
            for name in adapters:
                llm.unload_adapter(name)
