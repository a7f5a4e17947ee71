"""`tp-runtime build`"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from tp_plugins.errors import ConfigError
from tp_runtime.cli.shared import ModelArguments, with_model_arguments
from tp_runtime.logger import log


@with_model_arguments
def build(
    arguments: ModelArguments,
    output: Annotated[Path, typer.Option(help="The engine folder to write.", show_default=False)],
) -> None:
    """Build each rank's TensorRT plans. The folder then stands for MODEL, with these options as its defaults."""
    from tp_runtime.loader.engine_folder import write_folder

    if arguments.adapter:
        raise ConfigError("plans do not depend on adapters; give --adapter to the command that runs the folder")
    manifest = write_folder(arguments.model, arguments.given, output.expanduser())
    plans, ranks = sum(map(len, manifest.ranks)), len(manifest.ranks)
    log.info("Wrote %d plans for %d ranks to %s with %s", plans, ranks, output, manifest.toolchain.library)
