"""Messages and progress go to standard error, results to standard output."""

import os
import re
from collections.abc import Iterable, Sequence

from rich import progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

# Under torchrun, only the first process speaks.
_messages = Console(stderr=True, quiet=os.environ.get("RANK", "0") != "0")


def printable(text: object) -> str:
    """Control codes in a file's name would act on the terminal, so they are spelled out."""
    codes = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(codes, lambda code: ascii(code[0])[1:-1], str(text))


def say(*lines: str) -> None:
    for line in lines:
        _messages.print(Text(printable(line)), soft_wrap=True)


class _Description(progress.ProgressColumn):
    def render(self, task: progress.Task) -> Text:
        return Text(printable(task.description))


def progress_bar() -> progress.Progress:
    return progress.Progress(
        _Description(),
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
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if Console().is_terminal else 200).print(table)
