"""`tp-runtime batch`"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from tp_runtime.cli.shared import ModelArguments, with_model_arguments
from tp_runtime.logger import log

ServedNames = Annotated[
    list[str] | None, typer.Option(help="What requests call the base model. May be repeated. [default: MODEL]")
]
SplitReasoning = Annotated[
    bool, typer.Option("--split-reasoning", help="Return the reasoning apart from the content in every chat reply.")
]


@with_model_arguments
def batch(
    arguments: ModelArguments,
    input_path: Annotated[Path, typer.Option("--input", "-i", help="Requests, in OpenAI's batch JSONL format.")],
    output_path: Annotated[Path, typer.Option("--output", "-o", help="Answers. If it exists, the job resumes.")],
    served_model_name: ServedNames = None,
    split_reasoning: SplitReasoning = False,
) -> None:
    """Answer a file of completion and chat requests. Run it again after a kill, and it does only the rest."""
    from tp_runtime.loader.engine_folder import options_for
    from tp_runtime.openai.batch.identity import Identity
    from tp_runtime.openai.batch.job import Job
    from tp_runtime.openai.batch.output import Output
    from tp_runtime.openai.batch.source import Source
    from tp_runtime.openai.protocol.models import base_names

    base = base_names(arguments.model, served_model_name, arguments.adapters())
    source = Source(input_path)
    arguments.check()
    options = options_for(arguments.model, None, arguments.given)
    identity = Identity(arguments.model, options, arguments.adapters(), split_reasoning)
    with Output(output_path, source, identity) as output:
        if output.rows:
            log.info("Resuming: %d of %d lines are finished", output.rows, source.count)
        if output.rows < source.count:
            with arguments.open() as llm:
                Job(llm, base, source, output).run()
    log.info("%s has %d rows, of which %d are errors", output_path, output.rows, output.errors)
