"""`kernelpick tune` and `profile`."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer
from rich import progress as bars
from rich.console import Console

from ..kernels.constraints import DEFAULT, Constraints
from ..kernels.devices import Device
from ..kernels.errors import NoKernelError
from ..kernels.problems import Problem
from ..selector.choosing.choice import Choice
from ..selector.choosing.dispatch import Selector
from ..selector.choosing.state import existing_store
from ..selector.store.records import times_of
from ..selector.text.terminal import printable
from ..selector.training.gain import gain_over_default, gain_over_vendor
from ._onnx import TunedModels, read_calls
from ._output import echo
from ._shared import DeviceName, print_outcome
from .workload import Inputs, Layout, Sizes

if TYPE_CHECKING:
    from ..selector.profiling.profiler import Progress
    from ..selector.workloads.sampler import ProfilingTask

app = typer.Typer()

Workloads = Annotated[
    list[str] | None, typer.Argument(help="Models, logs or lists of problems, to time first.")
]
Budget = Annotated[float, typer.Option(metavar="SECONDS", help="How long to take.")]
Seed = Annotated[int, typer.Option(help="Of the sampler that draws problems around the suites.")]
Cluster = Annotated[
    str | None, typer.Option("--ray", metavar="ADDRESS", help="Profile on a Ray cluster.")
]
MaxError = Annotated[
    float | None, typer.Option(help="The error budget that the workload will run with.")
]
Retime = Annotated[
    bool,
    typer.Option("--retime", help="Time the stored problems again, and replace their timings."),
]

_MOST_NAMED = 5
_GAIN_SHARE, _MOST_GAIN_S = 0.1, 10.0  # Of the budget, to measure the gain in ONNX Runtime.


@app.command()
def tune(
    workloads: Workloads = None,
    budget: Budget = 60,
    device: DeviceName = None,
    if_needed: Annotated[
        bool,
        typer.Option("--if-needed", help="Do nothing if the device is tuned for today's kernels."),
    ] = False,
    seed: Seed = 0,
    ray: Cluster = None,
    size: Sizes = None,
    inputs: Inputs = None,
    layout: Layout = None,
    max_error: MaxError = None,
    retime: Retime = False,
) -> None:
    """Time kernels on this device, refine its model, and say what that gained."""
    from ..selector.profiling.tuning import Schedule, learn

    limits = Constraints(max_error=max_error)
    selector, calls = Selector(), read_calls(workloads or [], size, layout, inputs)
    if if_needed and not _needs_tune(selector, selector.device(device)):
        return
    ends = Schedule.of(budget, refines=not ray and bool(selector.model(device)))
    is_here = not ray and selector.device(device) == selector.device("cpu")
    onnx = TunedModels((workloads or []) if is_here else [], selector, max_error, size, inputs)
    spare = min(_GAIN_SHARE * budget, _MOST_GAIN_S) if onnx.models else 0
    how = _Profiling(
        onnx.before(calls), limits, ends.profiling - spare, seed, retime, suites=True, quick=True
    )
    for timed, progress in _profile(selector, device, ray, how).items():
        with Console(stderr=True).status("Training"):
            outcome = learn(selector, timed, ends.training - spare, bool(progress.problems))
        if outcome:
            print_outcome(outcome)
        else:
            echo(
                "The model in force stays: too little was timed to improve on it. "
                "A longer tune on an idle machine would pay."
            )
        if len(onnx.models) < len(workloads or []):
            _print_gain(selector, timed, calls, limits)
    selector.reload()
    onnx.print_gains(spare / 2)


@app.command()
def profile(
    workloads: Workloads = None,
    budget: Budget = 60,
    device: DeviceName = None,
    seed: Seed = 0,
    ray: Cluster = None,
    size: Sizes = None,
    inputs: Inputs = None,
    layout: Layout = None,
    max_error: MaxError = None,
    retime: Retime = False,
) -> None:
    """Check and time kernels: on a workload, or else on the built-in suites."""
    from ..selector.profiling.tuning import check_budget

    limits = Constraints(max_error=max_error)
    selector, calls = Selector(), read_calls(workloads or [], size, layout, inputs)
    deadline = time.monotonic() + check_budget(budget)
    how = _Profiling(calls, limits, deadline, seed, retime, suites=not calls, quick=False)
    for timed in _profile(selector, device, ray, how):
        _print_gain(selector, timed, calls, limits)


def _needs_tune(selector: Selector, device: Device) -> bool:
    """Says why, or why not, unless the device has never been tuned."""
    from ..selector.training.versions import unmet_kernels

    unmet = unmet_kernels(existing_store(selector.location), device, selector.model(device))
    if unmet:
        echo(f"{len(unmet):,} kernels are new to its model or have changed, such as {unmet[0]}.")
    elif unmet is not None:
        echo(f"{device.name} has a model.")
    return unmet != []


class _Profiling(NamedTuple):
    """What `Curriculum` takes, and whether the suites follow the workload."""

    calls: Mapping[Problem, int]
    limits: Constraints
    deadline: float
    seed: int
    retime: bool
    suites: bool
    quick: bool


def _profile(
    selector: Selector, device: str | None, ray: str | None, how: _Profiling
) -> dict[Device, "Progress"]:
    from ..selector.profiling.profiler import profile
    from ..selector.profiling.tuning import local_device
    from ..selector.training.curriculum import Curriculum

    store = selector.store()

    @functools.cache
    def curriculum(where: Device) -> Curriculum:
        common = selector, where, how.calls, how.seed, how.limits, how.deadline
        return Curriculum(*common, quick=how.quick, retime=how.retime)

    def tasks_for(where: Device) -> Iterable["ProfilingTask"]:
        return curriculum(where).everything() if how.suites else curriculum(where).workload()

    seconds = how.deadline - time.monotonic()
    if ray:
        from ..selector.profiling.cluster import profile_on_cluster

        with _progress_bar("the cluster", seconds) as report:
            results = profile_on_cluster(
                ray, store, device or "cpu", tasks_for, seconds, report, curriculum
            )
    else:
        here = local_device(selector, device)
        with _progress_bar(here.name, seconds) as report:
            done = profile(store, here, tasks_for(here), seconds, report, guide=curriculum(here))
        results = {here: done}
    for where, progress in results.items():
        cause = "it would not end within the budget"
        progress.passed_over += [(problem, cause) for problem in curriculum(where).too_large]
        _print_progress(where, progress)
    return results


@contextlib.contextmanager
def _progress_bar(name: str, seconds: float) -> Iterator[Callable[["Progress"], None]]:
    """It is redrawn only between problems: a thread of its own would disturb the timings."""
    title, count = (
        bars.TextColumn(f"{{task.{f}}}", markup=False) for f in ("description", "fields[count]")
    )
    columns = title, bars.BarColumn(), bars.TaskProgressColumn(), count
    with bars.Progress(*columns, console=Console(stderr=True), auto_refresh=False) as bar:
        task = bar.add_task(printable(f"Profiling {name}"), total=max(seconds, 1e-3), count="")

        def report(progress: "Progress") -> None:
            left = math.ceil(max(0, seconds - progress.elapsed_s))
            count = f"{progress.problems} problems, {left} s left"
            bar.update(task, completed=progress.elapsed_s, count=count, refresh=True)

        try:
            yield report
        except KeyboardInterrupt:
            bar.console.print("Stopped. What was timed is stored; run the command again to go on.")
            raise
        bar.update(task, completed=seconds, count="")


def _print_progress(device: Device, progress: "Progress") -> None:
    from ..selector.profiling.tuning import busy_warning

    if busy := busy_warning(progress):
        echo(f"kernelpick: warning: {busy}", err=True)
    echo(
        f"Stored {progress.timings:,} timings of {progress.problems:,} problems on {device.name} "
        f"in {progress.elapsed_s:.0f} s."
    )
    failed = (
        f"{row.kernel} failed on {problem}: {row.failure}" for problem, row in progress.failures
    )
    passed = (f"passed over {problem}: {cause}" for problem, cause in progress.passed_over)
    lines = list(itertools.chain(failed, passed))
    for line in lines[:_MOST_NAMED]:
        echo(line, err=True)
    if len(lines) > _MOST_NAMED:
        echo(f"and {len(lines) - _MOST_NAMED} more; `kernelpick export` lists failures", err=True)


def _print_gain(
    selector: Selector, device: Device, calls: Mapping[Problem, int], limits: Constraints
) -> None:
    if not calls:
        return
    selector.reload(device)
    state = selector.state(device)

    def choices_within(constraints: Constraints) -> dict[Problem, Choice]:
        choices = {}
        for problem in calls:
            if times_of(state.timings.get(problem, ())):
                with contextlib.suppress(NoKernelError):
                    choices[problem] = selector.select(problem, device, constraints)
        return choices

    choices = choices_within(limits)
    echo(gain_over_vendor(state, choices, calls, limits))
    if limits.max_error is not None:
        echo(gain_over_default(state, choices, choices_within(DEFAULT), calls, limits.max_error))
