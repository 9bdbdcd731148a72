"""A progress bar on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from sharpserve.errors import escape_control_characters


@contextmanager
def show_progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar."""
    name = TextColumn("{task.description}", markup=False)
    columns = (name, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn())
    # Progress advances a batch at a time, so the speed estimate needs a long window.
    with Progress(
        *columns, console=Console(stderr=True), refresh_per_second=1, speed_estimate_period=3600
    ) as bars:
        yield partial(bars.advance, bars.add_task(escape_control_characters(title), total=total))
