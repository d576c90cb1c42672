"""Checks a GPU's kernel against float64 before its first plan, where no timing has done so."""

import math
import threading
from typing import TYPE_CHECKING, Any

from ...kernels import registry
from ...kernels.constraints import Constraints
from ...kernels.devices import Device
from ...kernels.errors import DeviceError
from ...kernels.kernel import Kernel
from ...kernels.operations import make_plan
from ...kernels.problems import Problem
from ...kernels.strides import strides_of
from .choice import Choice
from .sources import warn

if TYPE_CHECKING:
    from .dispatch import Selector

FAILED: dict[tuple[str, str], str] = {}
"""Why a kernel is ruled out until this process ends, by the names of the device and the kernel."""

_PASSED: set[tuple[str, str, str]] = set()  # Device, kernel and dtype.
_ERRORS: dict[tuple[str, str, Problem], float] = {}  # What this process saw of a vendor's kernel.
_ONE_AT_A_TIME = threading.Lock()


def select_to_run(
    selector: "Selector", problem: Problem, device: Device, constraints: Constraints, **options: Any
) -> Choice:
    """As `select`, for a caller that is about to plan the answer on the current device."""
    while True:
        choice = selector.select(problem, device, constraints, **options)
        if device.backend == "cpu":
            return choice
        kernel = registry.kernel(choice.kernel)
        reason = failure(selector, kernel, problem, device)
        if not (reason := reason or _unvouched(selector, kernel, problem, device, constraints)):
            return choice
        warn(f"passing over {kernel.name} on {device.name}: {reason}")


def failure(
    selector: "Selector", kernel: Kernel[Any], problem: Problem, device: Device
) -> str | None:
    """Why the kernel failed its check, which rules it out. It runs once for each dtype."""
    name, form = (device.name, kernel.name), (device.name, kernel.name, problem.dtype)
    if device.backend == "cpu" or name in FAILED or form in _PASSED:
        return FAILED.get(name)
    if not problem.flops or not registry.backend(device.backend).may_wait():
        return None
    with _ONE_AT_A_TIME:
        if name not in FAILED and form not in _PASSED:
            trial = kernel.first_trial(problem, device)
            if trial and not _was_timed(selector, kernel, problem.dtype, device):
                _, reason = _try(kernel, trial, device)
                if reason:
                    FAILED[name] = f"it failed its first check on this GPU: {reason}"
                    for observer in registry.observers:
                        observer()
                    return FAILED[name]
            _PASSED.add(form)
    return FAILED.get(name)


def _was_timed(selector: "Selector", kernel: Kernel[Any], dtype: str, device: Device) -> bool:
    """The profiler checks every result that it times."""
    return any(
        row.kernel == kernel.name and row.time_ms is not None and row.error is not None
        for problem, rows in list(selector.state(device).timings.items())
        if problem.dtype == dtype
        for row in rows
    )


def _unvouched(
    selector: "Selector",
    kernel: Kernel[Any],
    problem: Problem,
    device: Device,
    constraints: Constraints,
) -> str | None:
    """A library that only a stored measurement admits may choose another algorithm here, in another
    version or mode. So it is measured again, and a worse error replaces the stored one in memory.
    """
    budget, key = constraints.error_budget(problem), (device.name, kernel.name, problem)
    if kernel.family != "vendor" or kernel.error(problem) <= budget:
        return None
    if key not in _ERRORS:
        if not registry.backend(device.backend).may_wait():
            return None
        with _ONE_AT_A_TIME:
            error, _ = _try(kernel, problem, device)
        _ERRORS[key] = math.inf if error is None else error
    if (error := _ERRORS[key]) <= budget:
        return None
    rows = selector.state(device).timings.get(problem, [])
    seen = [row._replace(error=error) for row in rows if row.kernel == kernel.name]
    selector.remember(device, problem, seen)
    return f"its error on {problem} is now {error:.1e}, which exceeds max_error={budget:g}"


def _try(kernel: Kernel[Any], problem: Problem, device: Device) -> tuple[float | None, str | None]:
    """The error on random operands, and what is wrong with the kernel, if anything."""
    from ..profiling.trial import Trial  # Most processes never need it.

    backend, trial = registry.backend(device.backend), Trial(problem)
    given = iter(trial.operands)
    inputs = [
        None if each.constant or each.optional else backend.upload(next(given))
        for each in problem.runner_inputs
    ]
    constants = [None if c is None else backend.upload(c) for c in (trial.weight, trial.bias)]
    out = backend.empty(problem.output, strides_of(problem.result), problem.result.dtype)
    backend.copy(out, backend.broadcast(backend.upload(trial.nan()), problem.output))
    try:
        # Through the runner, so that a recording of the caller's workload does not count it.
        result = backend.download(
            make_plan(kernel, problem, device, *constants).runner(*inputs, out)
        )
    except DeviceError as error:
        if not backend.healthy():
            remedy = f"`kernelpick deny {kernel.name} --device {device.backend}` rules it out"
            raise DeviceError(
                f"cannot use {device.name} in this process any more: {kernel.name} faulted in its "
                f"first check ({error}). {remedy}"
            ) from error
        if "out of memory" in str(error).lower():
            raise  # That says nothing of the kernel.
        return None, str(error).splitlines()[0]
    return trial.verdict(result, kernel.error(problem))
