"""`kernelpick pin`, `unpin`, `deny`, `allow` and `rules`."""

from typing import Annotated

import typer

from ..selector.choosing import rules
from ..selector.choosing.dispatch import default_selector
from ..selector.workloads.summary import label
from ._output import print_json, print_table
from ._shared import AsJson, DeviceName, Problems, read_problems

app = typer.Typer()

Pattern = Annotated[str, typer.Argument(help="A kernel's name, or a pattern: '*.winograd.*'.")]
Scope = Annotated[
    list[str] | None, typer.Argument(help="Workload files, or problems as JSON. By default, all.")
]


@app.command()
def pin(kernel: str, problems: Problems, device: DeviceName = None) -> None:
    """Make a kernel the answer for some problems."""
    rules.pin(default_selector(), list(read_problems(problems)), kernel, device)


@app.command()
def unpin(problems: Problems, device: DeviceName = None) -> None:
    """Remove some problems' pins."""
    rules.pin(default_selector(), list(read_problems(problems)), None, device)


@app.command()
def deny(kernel: Pattern, problems: Scope = None, device: DeviceName = None) -> None:
    """Keep kernels from being selected."""
    rules.deny(default_selector(), kernel, list(read_problems(problems or [])), device)


@app.command()
def allow(kernel: Pattern, problems: Scope = None, device: DeviceName = None) -> None:
    """Remove what `deny` stored with the same arguments."""
    rules.allow(default_selector(), kernel, list(read_problems(problems or [])), device)


@app.command("rules")
def list_rules(device: DeviceName = None, as_json: AsJson = False) -> None:
    """List the pins and the rules to deny."""
    stored = default_selector().state(device).rules
    if as_json:
        print_json([rule.to_dict() for rule in stored])
    else:
        rows = [(r.action, r.kernel, label(r.problem) if r.problem else "all") for r in stored]
        print_table(("rule", "kernel", "problem"), rows)
