"""`kernelpick select` and `freeze`."""

from pathlib import Path
from typing import Annotated

import typer

from .. import selection
from ..selector.choosing.choice import Choice
from ..selector.choosing.dispatch import default_selector
from ..selector.training.gain import gain_over_vendor
from ..selector.workloads.summary import label
from ._output import echo, echo_written, print_json, print_table
from ._shared import (
    AsJson,
    DeviceName,
    Exact,
    MaxError,
    MaxWorkspace,
    Problems,
    read_problems,
)
from .workload import Layout, Sizes

app = typer.Typer()


@app.command()
def select(
    problems: Problems,
    device: DeviceName = None,
    max_workspace: MaxWorkspace = None,
    max_error: MaxError = None,
    exact: Exact = False,
    explain: Annotated[bool, typer.Option("--explain", help="Account for every kernel.")] = False,
    measure: Annotated[
        bool, typer.Option("--measure", help="Time the best three where the answer is uncertain.")
    ] = False,
    as_json: AsJson = False,
    size: Sizes = None,
    layout: Layout = None,
) -> None:
    """Name the fastest kernel for each problem."""
    calls, limits = read_problems(problems, size, layout), (max_workspace, max_error, exact)
    choices = {
        p: selection.select(p, device, *limits, explain=explain, measure=measure) for p in calls
    }
    if as_json:
        print_json(
            [{"problem": p.to_dict(), "count": calls[p]} | c.to_dict() for p, c in choices.items()]
        )
        return
    rows = [
        (label(p), calls[p], c.kernel, _ms(c.predicted_ms), _source(c)) for p, c in choices.items()
    ]
    print_table(("problem", "calls", "kernel", "ms", "source"), rows, (1, 3))
    for problem, choice in choices.items() if explain else ():
        echo(f"\n{label(problem)}")
        _print_explanation(choice)
    if lender := next(filter(None, (choice.borrowed_from for choice in choices.values())), None):
        echo(f"The model is that of {lender}; `kernelpick tune` makes one for this device.")
    where = default_selector().device(device)
    if not where.imported:
        echo(gain_over_vendor(default_selector().state(where), choices, calls))


def _print_explanation(choice: Choice) -> None:
    """The pick comes first, because the source of a pinned kernel's time is told nowhere else."""
    sources = choice.sources or {}
    ranked = [(choice.kernel, choice.predicted_ms), *choice.alternatives]
    rows = [(name, _ms(ms), "" if ms is None else sources[name], "") for name, ms in ranked]
    rows += [(name, "", "", reason) for name, reason in (choice.excluded or {}).items()]
    print_table(("kernel", "ms", "time from", "ruled out because"), rows, (1,))


def _ms(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"


def _source(choice: Choice) -> str:
    sure = "" if choice.confidence is None else f", {choice.confidence:.0%} sure"
    return choice.source + sure + ", out of distribution" * choice.out_of_distribution


@app.command()
def freeze(
    problems: Problems,
    output: Annotated[Path, typer.Option("--output", "-o", help="The plan file to write.")],
    device: DeviceName = None,
    max_workspace: MaxWorkspace = None,
    max_error: MaxError = None,
    exact: Exact = False,
    size: Sizes = None,
    layout: Layout = None,
) -> None:
    """Write a workload's choices to a plan file, which KERNELPICK_PLAN then names."""
    calls = read_problems(problems, size, layout)
    selection.freeze(calls, output, device, max_workspace, max_error, exact)
    echo_written(f"Froze {len(calls):,} choices in {output}.", output)
