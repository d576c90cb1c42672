"""`kernelpick export`, `suggest`, `devices` and `remove-device`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from ..selector.choosing.dispatch import Selector
from ..selector.text.tables import replacing
from ..selector.text.terminal import printable, printable_on_terminal
from ._output import echo, print_json, print_table
from ._shared import AsJson, Problems, read_problems

app = typer.Typer()


@app.command()
def export(
    output: Annotated[
        Path | None,
        typer.Argument(help="A .csv file, or .csv.gz, .bz2 or .xz.", show_default="stdout"),
    ] = None,
    device: Annotated[str | None, typer.Option(help="Only this device's.")] = None,
) -> None:
    """Write the stored timings as CSV."""
    from ..selector.store.timings_csv import write_timings

    selector = Selector()
    store = selector.bundle() or selector.store()
    names = [selector.device(device).name] if device else sorted(store.problem_counts())
    named = output if str(output) != "-" else None
    with replacing(named) if named else printable_on_terminal(sys.stdout) as file:
        write_timings(file, map(store.timings, names))


@app.command()
def suggest(
    problems: Problems,
    device: Annotated[str, typer.Option(help="Its name in the timings. It may have none yet.")],
    count: Annotated[int, typer.Option(min=1, max=1000, help="How many to name.")] = 60,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Save as a .json or .csv file.")
    ] = None,
) -> None:
    """Name the problems whose timings would teach an imported device's model most."""
    from ..selector.training import suggestions
    from ..selector.workloads.workload import Workload

    calls, chosen = read_problems(problems), Workload()
    for problem in suggestions.suggest(Selector().store(), device, calls, count):
        chosen.add(problem, calls[problem])
    if output:
        chosen.save(output)
    else:
        echo(chosen.to_json())


@app.command()
def devices(as_json: AsJson = False) -> None:
    """List the devices that can be selected for."""
    selector = Selector()
    counts = (selector.bundle() or selector.store()).problem_counts()
    rows = [d.to_dict() | {"problems": counts.get(d.name, 0)} for d in selector.devices()]
    if as_json:
        print_json(rows)
    else:
        cells = [(r["name"], r["backend"] or "imported", f"{r['problems']:,}") for r in rows]
        print_table(("device", "kernels", "problems timed"), cells, (2,))


@app.command()
def remove_device(
    device: Annotated[str, typer.Argument(help="cpu, cuda or a device's name.")],
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
) -> None:
    """Remove a device from the database, with its timings, models, rules and demand."""
    selector = Selector()
    name = selector.device(device).name
    if not yes:
        question = f"Remove {name} with all its timings, models and rules, for good?"
        typer.confirm(printable(question), abort=True, err=True)
    removed = selector.store().remove_device(name)
    echo(f"Removed {name}: {', '.join(f'{count:,} {kind}' for kind, count in removed.items())}.")
