"""`kernelpick optimize`: rewrites an ONNX model to use the kernels."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..kernels.constraints import Constraints
from ..kernels.errors import DataError
from ..selector.choosing.dispatch import Selector
from ..selector.text.destinations import descriptor_of
from ._onnx import importing_onnx, print_gain, sampled_model
from ._output import echo, echo_written
from .workload import Inputs, Sizes

if TYPE_CHECKING:
    from ..onnx._sampled import SampledModel

app = typer.Typer()

_GAIN_SECONDS = 3.0


@app.command()
def optimize(
    model: Annotated[Path, typer.Argument(help="An ONNX model.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The model to write.")],
    max_error: Annotated[
        float | None, typer.Option(help="The relative error that each layer may have.")
    ] = None,
    refine: Annotated[
        bool,
        typer.Option(
            "--refine", help="Race kernels inside the running model, and store the times."
        ),
    ] = False,
    size: Sizes = None,
    inputs: Inputs = None,
) -> None:
    """Rewrite an ONNX model, so that ONNX Runtime runs its layers on the kernels."""
    with importing_onnx(f"optimize {model}"):
        from ..onnx import library_path
        from ..onnx._files import ModelFile, data_file_of
        from ..onnx._rewriting import rewrite
    if (size or inputs) and not refine:
        hint = "--size" if size else "--inputs"
        raise typer.BadParameter("only --refine runs the model", param_hint=hint)
    file = ModelFile(model)
    for written in filter(Path.exists, (output, data_file_of(output))):
        if any(each.exists() and written.samefile(each) for each in (model, *file.data_files)):
            raise DataError(f"cannot write {written}: it is part of the model that is being read")
    account = rewrite(file, max_error)
    selector = Selector()
    if sampled := sampled_model(model, selector, max_error, size, inputs) if refine else None:
        selector.store()  # The times need a database, and the inputs must suit the model.
        sampled.layers()
    weights = "" if file.is_one_file else f" and {data_file_of(output).name}"
    file.save(output)
    needs = f"Register {library_path()} to run it."
    ending = needs if account.stretches or account.earlier else "It runs as it did."
    echo_written(f"{account}\nWrote {output}{weights}. {ending}", output)
    if sampled:
        is_piped = descriptor_of(output) == 1
        echo(_refined(sampled, selector, Constraints(max_error=max_error)), is_piped)
        print_gain(sampled, _GAIN_SECONDS, "" if inputs else " on made-up inputs", is_piped)


def _refined(model: "SampledModel", selector: Selector, limits: Constraints) -> str:
    from ..selector.profiling.in_model import refine

    before = {layer.problem: layer.kernel for layer in model.layers()}
    refine(model, selector, model.device, limits, selector.record)
    after = {layer.problem: layer.kernel for layer in model.layers()}
    changed = sum(before.get(problem) != kernel for problem, kernel in after.items())
    return (
        f"Refined: {changed} of {len(after)} problems now get another kernel. The times are part "
        f"of the tune of {model.device.name}, which `kernelpick bundle` writes out for a server."
    )
