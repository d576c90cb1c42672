"""All that commands print goes through here, since it may quote a file or the database."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..selector.text.destinations import descriptor_of
from ..selector.text.terminal import printable


def echo(text: object, err: bool = False) -> None:
    typer.echo(printable(str(text)), err=err)


def echo_written(text: str, output: Path) -> None:
    """Says that `output` was written, without adding to it if it is standard output."""
    echo(text, err=descriptor_of(output) == 1)


def print_json(value: Any) -> None:
    echo(json.dumps(value, indent=2))


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], numbers: Iterable[int] = ()
) -> None:
    """Cells are plain text, and are never cut short. `numbers` are the columns to align right."""
    table = Table(box=None, pad_edge=False)
    for title in header:
        table.add_column(Text(printable(title)), overflow="fold")
    for index in numbers:
        table.columns[index].justify = "right"
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=400)).print(table)
