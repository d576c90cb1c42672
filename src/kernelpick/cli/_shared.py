"""Options and output that the selector's commands have in common."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..kernels.devices import Device
from ..kernels.errors import DataError, DeviceError
from ..kernels.operations import problem_from_dict
from ..kernels.problems import Problem
from ..selector.choosing.dispatch import Selector
from ..selector.text.figures import FEW, card_columns, card_rows, held_out_caveat
from ..selector.text.verdict import verdict_lines
from ._output import echo, print_table
from .workload import read_workloads, require_problems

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
    if arguments:
        require_problems(workload)
    return dict((workload.with_layout(layout) if layout else workload).counts)


def timed_device(selector: Selector, name: str | None) -> Device:
    """If none is named: this CPU, or the only device that has timings."""
    if name is not None:
        return selector.device(name)
    here, timed = selector.device(), list((selector.bundle() or selector.store()).problem_counts())
    if here.name in timed or not timed:
        return here
    if len(timed) > 1:
        raise DeviceError(f"this CPU has no timings: choose --device from {', '.join(timed)}")
    return selector.device(timed[0])


def print_card(device: Device, card: Mapping[str, Any]) -> None:
    if verdict := list(verdict_lines(device.name, card)):
        for line in (*verdict, ""):
            echo(line)
    echo(f"Report card of {device.name}, trained on {card['problems']:,} problems")
    if card["tested"] < FEW:
        echo(f"Fewer than {FEW} could be held out, which is too few for any figure.")
        return
    columns = card_columns(card)
    print_table(["", *columns], card_rows(list(columns.values())), range(1, len(columns) + 1))
    echo(f"The best single kernel: {card['best_single_kernel']}")
    if caveat := held_out_caveat(device, card):
        echo(f"{caveat} `kernelpick evaluate` leaves that model out.")
    elif card["started_from"]:
        echo(f"It started from what is known of {', '.join(card['started_from'])}.")


def print_outcome(outcome: "Outcome") -> None:
    model = outcome.model
    verdict = "is now in force" if outcome.promoted else "is stored, but the old model stays"
    # A card's own verdict gives the figures of a model that passed.
    reason = "" if outcome.promoted and "verdict" in model.card else f": {outcome.reason}"
    echo(f"Version {outcome.version} {verdict}{reason}.")
    print_card(model.device, model.card)
