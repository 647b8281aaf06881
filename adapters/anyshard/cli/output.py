"""Reports go to standard output, progress to standard error. No text is ever read as markup."""

from __future__ import annotations

import contextlib
import json
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Callable

import click
from rich.filesize import decimal

from anyshard.sizes import parse_bytes

#: How often a log gets a line of progress.
LOG_SECONDS = 10.0
json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")


def print_json(report: Any) -> None:
    click.echo(json.dumps(report, indent=2, allow_nan=False))


def printable(text: object) -> str:
    """Names come from files, and must not steer the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(text))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    # Imported late, as rich takes as long to load as 100 MB take to convert.
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(Text(header), overflow="fold") for header in headers), box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    # In a pipe, a row stays on one line for grep.
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


class _ProgressLines:
    def __init__(self, action: str, total_bytes: int) -> None:
        self._action, self._total, self._done = action, total_bytes, 0
        self._lock, self._last = threading.Lock(), time.monotonic()

    def advance(self, count: int) -> None:
        with self._lock:
            self._done = min(self._done + count, self._total)
            if self._total and time.monotonic() - self._last >= LOG_SECONDS:
                self._last, share = time.monotonic(), self._done / self._total
                click.echo(f"{self._action}: {share:.0%}, {decimal(self._done)} of {decimal(self._total)}", err=True)


@contextlib.contextmanager
def progress_bar(action: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Gives a function that takes the bytes just done, on any thread. A terminal gets a bar, and a log gets lines."""
    if not sys.stderr.isatty():
        yield _ProgressLines(action, total_bytes).advance
        return
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task(action, total=total_bytes)
        yield lambda done: bar.advance(task, done)


def as_bytes(context: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    if text is not None and parse_bytes(text) is None:
        raise click.BadParameter(f"{text!r} is no size. Write it as 80GiB, 24GB or 512MiB.")
    return None if text is None else parse_bytes(text)
