"""`kernelpick kernels`."""

from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..kernels import registry
from ._output import print_json

app = typer.Typer()


@app.command()
def kernels(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List every kernel, usable here or not."""
    rows = [kernel.describe() for kernel in registry.all_kernels().values()]
    if as_json:
        print_json(rows)
        return
    table = Table("kernel", "op", "exact", "not usable here", box=None)
    table.columns[0].no_wrap = True
    for row in rows:
        cells = row["name"], row["op"], "yes" if row["exact"] else "no", row["missing"] or ""
        table.add_row(*map(Text, cells))
    Console().print(table)
