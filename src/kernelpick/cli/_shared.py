"""Options and output that the selector's commands have in common."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..kernels.devices import Device
from ..kernels.errors import DataError, DeviceError
from ..kernels.operations import problem_from_dict
from ..kernels.problems import Problem
from ..selector.dispatch import Selector
from ..selector.figures import card_rows
from .workload import read_workloads

if TYPE_CHECKING:
    from ..selector.training.promotion import Outcome

DeviceName = Annotated[
    str | None, typer.Option("--device", help="cpu, cuda or a device's name.", show_default="cpu")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Problems = Annotated[
    list[str],
    typer.Argument(help='Workload files, or problems as JSON: {"op": "matmul", "m": 64, …}.'),
]
MaxWorkspace = Annotated[int | None, typer.Option(help="The most bytes of scratch.")]
MaxError = Annotated[float | None, typer.Option(help="The most relative L2 error.")]
Exact = Annotated[bool, typer.Option("--exact", help="Rule out Winograd and Strassen.")]


def read_problems(
    arguments: Iterable[str], sizes: Sequence[str] | None = None, layout: str | None = None
) -> dict[Problem, int]:
    """Calls by problem."""
    inline = [text for text in arguments if text.lstrip().startswith("{")]
    workload = read_workloads([Path(text) for text in arguments if text not in inline], sizes)
    for text in inline:
        try:
            description = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise DataError(
                f"cannot read the problem {text:.60}: it is not JSON ({error})"
            ) from error
        workload.add(problem_from_dict(description))
    if arguments and not workload.counts:
        raise DataError("cannot use the workload: it holds no convolution or matrix product")
    return dict((workload.with_layout(layout) if layout else workload).counts)


def timed_device(selector: Selector, name: str | None) -> Device:
    """If none is named: this CPU, or the only device that has timings."""
    if name is not None:
        return selector.device(name)
    here, timed = selector.device(), list(selector.store().problem_counts())
    if here.name in timed or not timed:
        return here
    if len(timed) > 1:
        raise DeviceError(f"this CPU has no timings: choose --device from {', '.join(timed)}")
    return selector.device(timed[0])


def print_json(value: Any) -> None:
    typer.echo(json.dumps(value, indent=2))


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], numbers: Iterable[int] = ()
) -> None:
    """Cells are plain text, and are never cut short. `numbers` are the columns to align right."""
    table = Table(*header, box=None, pad_edge=False)
    for index in numbers:
        table.columns[index].justify = "right"
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=400)).print(table)


def print_card(device: str, card: Mapping[str, Any]) -> None:
    typer.echo(f"Report card of {device}, trained on {card['problems']:,} problems")
    if not card["tested"]:
        typer.echo("There are too few layers to hold any out.")
        return
    columns = {"all": card} | (dict(card["ops"]) if len(card["ops"]) > 1 else {})
    print_table(["", *columns], card_rows(list(columns.values())), range(1, len(columns) + 1))
    typer.echo(f"The best single kernel: {card['best_single_kernel']}")
    if card["started_from"]:
        typer.echo(f"It started from what is known of {', '.join(card['started_from'])}.")


def print_outcome(outcome: "Outcome") -> None:
    print_card(outcome.model.device.name, outcome.model.card)
    verdict = "is now in force" if outcome.promoted else "is stored, but the old model stays"
    typer.echo(f"Version {outcome.version} {verdict}: {outcome.reason}.")
