"""`kernelpick workload`: what kernelpick reads in a model or a log."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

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
Inputs = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FILE.npz",
        help="Sample inputs of an ONNX model, from numpy.savez. Repeat it for several runs.",
    ),
]


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def read_sizes(sizes: Sequence[str] | None) -> dict[str, list[int]]:
    values: dict[str, list[int]] = {}
    for size in sizes or ():
        name, _, value = size.rpartition("=")
        if not name or not value.strip().isdecimal():
            raise typer.BadParameter(f"{size} is not NAME=N, such as batch=8", param_hint="--size")
        values.setdefault(name.strip(), []).append(int(value))
    return values


def read_workloads(
    paths: Sequence[Path],
    sizes: Sequence[str] | None = None,
    layout: str | None = None,
    inputs: Sequence[Path] | None = None,
) -> "Workload":
    """The files' calls together. Says on standard error what each file had to skip."""
    from ..selector.workloads.files import read_workload
    from ..selector.workloads.onnx_samples import read_inputs
    from ..selector.workloads.workload import Workload

    values = read_sizes(sizes)
    if values and not any(map(is_onnx, paths)):
        raise typer.BadParameter("only ONNX models have symbolic sizes", param_hint="--size")
    if inputs and not any(map(is_onnx, paths)):
        raise typer.BadParameter("only ONNX models take sample inputs", param_hint="--inputs")
    feeds, whole = [read_inputs(path) for path in inputs or ()], Workload()
    runs: list[tuple[Path, Any]] = []
    for path in paths:
        runs += [(path, feed) for feed in feeds] if feeds and is_onnx(path) else [(path, None)]
    for path, feed in runs:
        part = read_workload(path, sizes=values, inputs=feed)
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
    inputs: Inputs = None,
) -> None:
    """List the problems in a model or a log, with their numbers of calls."""
    from ..selector.workloads.summary import summary

    found = read_workloads(files, size, layout, inputs)
    require_problems(found)
    if output:
        found.save(output)
    echo(found.to_json() if as_json else summary(found))
