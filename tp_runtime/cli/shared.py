"""The arguments that every command which runs a model takes."""

from __future__ import annotations

import contextlib
import functools
import inspect
import signal
import sys
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tp_plugins.errors import ConfigError
from tp_runtime.cli.flags import option_parameters

if TYPE_CHECKING:
    from tp_runtime.cli.preflight import Preflight
    from tp_runtime.frontend.llm import LLM


@dataclass(frozen=True)
class ModelArguments:
    given: dict[str, Any]  # the options of `LLM` that have a flag on the command line
    model: Annotated[str, typer.Argument(help="A folder or a hub id.", show_default=False)]
    adapter: Annotated[
        list[str] | None, typer.Option(metavar="NAME=PATH", help="An adapter to load. May be repeated.")
    ] = None

    def adapters(self) -> dict[str, str]:
        adapters: dict[str, str] = {}
        for given in self.adapter or ():
            name, _, path = given.partition("=")
            if not name or not path:
                raise ConfigError(f"--adapter takes NAME=PATH, not {given!r}")
            if name in adapters:
                raise ConfigError(f"--adapter gives the name {name!r} twice")
            adapters[name] = path
        return adapters

    def check(self, use: str | None = None) -> Preflight:
        """Refuse bad options and adapters before the ranks start. `use` names an adapter that must exist."""
        from tp_runtime.cli.preflight import Preflight

        return Preflight(self.model, self.given, self.adapters(), use)

    def open(self, **defaults: Any) -> LLM:
        """The model, with its adapters loaded. Call `check` first."""
        from tp_runtime.frontend.llm import LLM

        llm = LLM(self.model, **defaults | self.given)
        try:
            for name, path in self.adapters().items():
                llm.load_adapter(name, path, replace=True)  # it may be in --adapter-dir too
        except BaseException:
            llm.close()
            raise
        return llm


@contextlib.contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """SIGTERM unwinds the stack as Ctrl-C does, so that outputs are synced and ranks closed."""
    previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)


def with_model_arguments(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the model, its adapters and its options in place of the command's first parameter."""
    options = option_parameters()
    parameters = [*_parameters(command)[1:], *_parameters(ModelArguments)[1:], *options]

    @functools.wraps(command)
    def wrapper(model: str, adapter: list[str] | None, **values: Any) -> None:
        from tp_runtime.executor.launchers import join_mpi_job

        given = {option.name: value for option in options if (value := values.pop(option.name)) is not None}
        join_mpi_job(given.get("launcher"))
        with exit_on_sigterm():
            command(ModelArguments(given, model, adapter), **values)

    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    hints = typing.get_type_hints(function, include_extras=True)
    return [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY, annotation=hints[name])
        for name, parameter in inspect.signature(function).parameters.items()
    ]
