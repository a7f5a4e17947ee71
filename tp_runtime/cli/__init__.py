"""The `tp-runtime` command. A new command adds one line to `_COMMANDS`.

Each command imports torch and the rest only when it runs, so that `--help` is quick.
"""

from __future__ import annotations

import logging
import sys
from typing import Annotated

import typer

from tp_plugins.errors import TpRuntimeError
from tp_runtime import __version__
from tp_runtime.cli import batch, bench, build, doctor, generate, quantize, serve
from tp_runtime.cli.flags import Command, with_flag_names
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
    rich_markup_mode=None,  # Rich's tables cut long flags short
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in _COMMANDS:
    summary = (command.__doc__ or "").partition(". ")[0].rstrip(".") + "."  # or the list of commands cuts it short
    app.command(cls=Command, no_args_is_help=command is not doctor.doctor, short_help=summary)(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tp-runtime {__version__}")
        raise typer.Exit


@app.callback()
def _top_level(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


class _FlagFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return with_flag_names(super().format(record))


def main() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_FlagFormatter())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        app()
    except TpRuntimeError as error:
        sys.exit(f"error: {with_flag_names(str(error))}")
