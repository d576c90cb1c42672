"""`kernelpick kernels`."""

import json
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..kernels import registry

app = typer.Typer()


@app.command()
def kernels(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List every kernel, usable here or not."""
    rows = [kernel.describe() for kernel in registry.all_kernels().values()]
    if as_json:
        typer.echo(json.dumps(rows, indent=2))
        return
    table = Table("kernel", "op", "exact", "not usable here", box=None)
    table.columns[0].no_wrap = True
    for row in rows:
        cells = row["name"], row["op"], "yes" if row["exact"] else "no", row["missing"] or ""
        table.add_row(*map(Text, cells))
    Console().print(table)
