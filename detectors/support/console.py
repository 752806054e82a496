"""Messages and progress go to standard error, results to standard output."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar

from rich import progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

# Under torchrun, only the first process speaks.
_messages = Console(stderr=True, quiet=os.environ.get("RANK", "0") != "0")
_aloud = ContextVar("aloud", default=True)
_notes: ContextVar[list[str] | None] = ContextVar("notes", default=None)


@contextlib.contextmanager
def noting(aloud: bool) -> Iterator[list[str]]:
    """Collects what this thread says. Unless `aloud`, nothing is printed, and no progress shown."""
    notes: list[str] = []
    aloud_before, notes_before = _aloud.set(aloud), _notes.set(notes)
    try:
        yield notes
    finally:
        _aloud.reset(aloud_before)
        _notes.reset(notes_before)


def printable(text: object) -> str:
    """Control codes in a file's name would act on the terminal, so they are spelled out."""
    codes = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(codes, lambda code: ascii(code[0])[1:-1], str(text))


def say(*lines: str) -> None:
    if (notes := _notes.get()) is not None:
        notes += lines
    show(*lines)


def show(*lines: str) -> None:
    """For passing news, which is not worth a note."""
    for line in lines if _aloud.get() else ():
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
        disable=not (_aloud.get() and _messages.is_terminal),
    )


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if Console().is_terminal else 200).print(table)
