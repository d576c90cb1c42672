"""`kernelpick workload`: what kernelpick reads in a model or a log."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..kernels.errors import DataError
from ._output import echo

if TYPE_CHECKING:
    from ..selector.workloads.workload import Workload

app = typer.Typer()

Sizes = Annotated[
    list[str] | None,
    typer.Option(
        "--size",
        metavar="NAME=N",
        help="A symbolic size of an ONNX model's inputs. Repeat a name to read it at each value.",
    ),
]
Layout = Annotated[
    str | None,
    typer.Option(help="Read every convolution as nchw or nhwc. kernelpick.torch computes in nhwc."),
]


def read_workloads(
    paths: Sequence[Path], sizes: Sequence[str] | None = None, layout: str | None = None
) -> "Workload":
    """The files' calls together. Says on standard error what each file had to skip."""
    from ..selector.workloads.files import read_workload
    from ..selector.workloads.workload import Workload

    values: dict[str, list[int]] = {}
    for size in sizes or ():
        name, _, value = size.rpartition("=")
        if not name or not value.strip().isdecimal():
            raise typer.BadParameter(f"{size} is not NAME=N, such as batch=8", param_hint="--size")
        values.setdefault(name.strip(), []).append(int(value))
    if values and not any(path.suffix.lower() == ".onnx" for path in paths):
        raise typer.BadParameter("only ONNX models have symbolic sizes", param_hint="--size")
    whole = Workload()
    for path in paths:
        part = read_workload(path, sizes=values)
        if not part.skipped:
            require_problems(part, str(path))
        whole.counts.update(part.counts)
        whole.skipped.update(part.skipped)
        for reason, count in part.skipped.most_common():
            echo(f"{path}: skipped {count}: {reason}", err=True)
    return whole.with_layout(layout) if layout else whole


def require_problems(found: "Workload", name: str = "the workload") -> None:
    if not found.counts:
        raise DataError(f"cannot use {name}: it holds no convolution or matrix product")


@app.command()
def workload(
    files: Annotated[list[Path], typer.Argument(help="Models, logs or lists of problems.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    output: Annotated[Path | None, typer.Option(help="Save as a .json or .csv file.")] = None,
    size: Sizes = None,
    layout: Layout = None,
) -> None:
    """List the problems in a model or a log, with their numbers of calls."""
    from ..selector.workloads.summary import summary

    found = read_workloads(files, size, layout)
    require_problems(found)
    if output:
        found.save(output)
    echo(found.to_json() if as_json else summary(found))
