"""Messages and progress go to standard error, results to standard output."""

import os
from collections.abc import Iterable, Sequence

from rich import progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

# Under torchrun, only the first process speaks.
_messages = Console(stderr=True, quiet=os.environ.get("RANK", "0") != "0")


def say(message: str) -> None:
    _messages.print(Text(message), soft_wrap=True)


def progress_bar() -> progress.Progress:
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=_messages,
        transient=True,
        refresh_per_second=2,
        disable=not _messages.is_terminal,
    )


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    Console(width=None if Console().is_terminal else 200).print(table)
