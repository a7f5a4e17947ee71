"""`tp-runtime generate`"""

from __future__ import annotations

from typing import Annotated

import typer

from tp_plugins.errors import ConfigError
from tp_runtime.cli.shared import ModelArguments, with_model_arguments
from tp_runtime.logger import log
from tp_runtime.sampling_params import SamplingParams


@with_model_arguments
def generate(
    arguments: ModelArguments,
    prompt: Annotated[str, typer.Option(help="The text to continue.", show_default=False)],
    chat: Annotated[
        bool, typer.Option("--chat", help="Send the prompt as a user's turn in the chat template.")
    ] = False,
    use: Annotated[str | None, typer.Option(help="The adapter that answers, where several are given.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens in the answer.")] = 64,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    top_k: Annotated[int, typer.Option(help="Sample from this many of the likeliest tokens; 0 is all.")] = 0,
    top_p: Annotated[float, typer.Option(help="Sample from the likeliest tokens that add up to this.")] = 1.0,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable. [default: random]")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="End before this text. May be repeated.")] = None,
) -> None:
    """Answer one prompt, with the adapter if one is given. The text goes to stdout and the log to stderr."""
    params = SamplingParams(
        max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed, stop=stop
    )
    names = list(arguments.adapters())
    if use is None and len(names) > 1:
        raise ConfigError(f"several adapters are given; choose one of {', '.join(names)} with --use")
    adapter = use or next(iter(names), None)
    arguments.check(adapter).check_prompt(prompt, chat)
    with arguments.open() as llm:
        if adapter:
            log.info("Answering with the adapter %s", adapter)
        turns = [{"role": "user", "content": prompt}]
        ids = llm._engine.chat_prompt(turns, llm._engine.resolve_adapter(adapter)) if chat else None
        for part in llm.stream(ids or prompt, params, adapter):
            print(part.text, end="", flush=True)
        print()
