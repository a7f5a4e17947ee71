"""The `tp-runtime` command. A new command adds one line to `_COMMANDS`.

Each command imports torch and the rest only when it runs, so that `--help` is quick.
"""

from __future__ import annotations

import logging
import sys

import typer

from tp_plugins.errors import TpRuntimeError
from tp_runtime.cli import batch, bench, build, doctor, generate, quantize, serve
from tp_runtime.logger import log

_COMMANDS = (
    generate.generate,
    batch.batch,
    serve.serve,
    build.build,
    quantize.quantize,
    bench.bench,
    doctor.doctor,
)

app = typer.Typer(
    help="Serve one tensor-parallel language model with a LoRA or DoRA adapter for every request.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in _COMMANDS:
    app.command(no_args_is_help=command is not doctor.doctor)(command)


def main() -> None:
    log.addHandler(logging.StreamHandler(sys.stderr))
    log.setLevel(logging.INFO)
    try:
        app()
    except TpRuntimeError as error:
        sys.exit(f"error: {error}")
