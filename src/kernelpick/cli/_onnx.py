"""For the commands that run an ONNX model, in ONNX Runtime, on sample inputs."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..kernels.errors import DataError
from ..kernels.problems import Problem
from ..selector.choosing.dispatch import Selector
from ._output import echo
from ._shared import read_problems
from .workload import is_onnx, read_sizes, read_workloads, require_problems

if TYPE_CHECKING:
    from ..onnx._sampled import SampledModel

# A tune takes first what is called most. This puts the operator's layers before the file's.
_PRECEDENCE = 1000


@contextlib.contextmanager
def importing_onnx(action: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise DataError(
            f"cannot {action} without {error.name}: install kernelpick[onnx]"
        ) from error


def read_calls(
    arguments: Sequence[str],
    sizes: Sequence[str] | None,
    layout: str | None,
    inputs: Sequence[Path] | None,
) -> dict[Problem, int]:
    """As `read_problems`, with each ONNX model run on the sample inputs."""
    if not inputs:
        return read_problems(arguments, sizes, layout)
    models = [Path(each) for each in arguments if is_onnx(Path(each))]
    found = read_workloads(models, sizes, layout, inputs)
    others = [each for each in arguments if not is_onnx(Path(each))]
    found.counts.update(read_problems(others, None, layout))
    require_problems(found)
    return dict(found.counts)


def sampled_model(
    path: Path,
    selector: Selector,
    max_error: float | None,
    sizes: Sequence[str] | None,
    inputs: Sequence[Path] | None,
) -> "SampledModel":
    """On the inputs in those files, or else on made-up ones of those sizes."""
    with importing_onnx(f"run {path}"):
        from ..onnx._sampled import SampledModel
        from ..selector.workloads.onnx_graph import made_up_inputs
        from ..selector.workloads.onnx_samples import read_inputs
    if sizes and inputs:
        raise DataError(f"cannot run {path} with both sizes and sample inputs, which fix them")
    feeds = list(map(read_inputs, inputs)) if inputs else made_up_inputs(path, read_sizes(sizes))
    return SampledModel(path, feeds, selector, max_error)


class TunedModels:
    """The ONNX files among a tune's workloads. One that cannot be run is only read."""

    def __init__(
        self,
        workloads: Sequence[str],
        selector: Selector,
        max_error: float | None,
        sizes: Sequence[str] | None,
        inputs: Sequence[Path] | None,
    ) -> None:
        self.models: list[SampledModel] = []
        self._calls = Counter[Problem]()
        self._remark = "" if inputs else " on made-up inputs"
        self._unmeasured: list[str] = []
        for path in filter(is_onnx, map(Path, workloads)):
            try:
                model = sampled_model(path, selector, max_error, sizes, inputs)
                self._calls += model.calls()
            except DataError as error:
                self._unmeasured.append(f"No gain was measured in ONNX Runtime: {error}")
            else:
                self.models.append(model)

    def before(self, calls: Mapping[Problem, int]) -> dict[Problem, int]:
        """The layers as the operator runs them, in its layout, fused and merged; then `calls`."""
        return {**calls, **{problem: _PRECEDENCE * n for problem, n in self._calls.items()}}

    def print_gains(self, seconds: float) -> None:
        for line in self._unmeasured:
            echo(line)
        for model in self.models:
            print_gain(model, seconds / len(self.models), self._remark)


def print_gain(model: "SampledModel", seconds: float, remark: str, err: bool = False) -> None:
    from ..onnx._gain import measure_gain

    if not (model.account.stretches or model.account.earlier):
        echo(f"ONNX Runtime keeps all of {model.path}: `kernelpick optimize` says why.", err)
        return
    gain = measure_gain(model, seconds)
    echo(f"In ONNX Runtime, {model.path}{remark} takes {gain}", err)
