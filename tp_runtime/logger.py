"""Progress bars and the log, both on stderr."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn

log = logging.getLogger("tp_runtime")


@contextlib.contextmanager
def progress_bar(description: str, total: float | None, enabled: bool = True) -> Iterator[Callable[[float], None]]:
    """Gives a function that advances the bar. It is drawn only on a terminal."""
    console = Console(stderr=True)
    if not (enabled and console.is_terminal):
        yield lambda amount: None
        return
    columns = TextColumn(description), BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=4) as bar:
        task = bar.add_task("", total=total)
        yield lambda amount: bar.advance(task, amount)
