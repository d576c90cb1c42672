"""Finds the stored races that a new or changed kernel might now win."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from ...kernels import registry
from ...kernels.constraints import DEFAULT
from ...kernels.devices import Device
from ...kernels.kernel import Kernel
from ...kernels.problems import Problem
from .records import Timing, Timings, times_of

_LEAD = 1.3  # A smaller one may be the error of the estimates.


def is_outdated(
    problem: Problem, device: Device, rows: Sequence[Timing], rivals: Iterable[Kernel[Any]]
) -> bool:
    """Whether a kernel that has changed since these timings had won, or one of `rivals` that did
    not race is estimated to be clearly faster than all that did. `rows` are of every version.

    Every race holds the kernel with the best estimate, so such a rival came or changed later.
    Timings that no race made, as when a user imports a few, are taken as they are.
    """
    kernels = registry.kernels(device.backend, problem.op)

    def allowed(kernel: Kernel[Any]) -> bool:
        return not kernel.missing() and not DEFAULT.exclusion(kernel, problem, device)

    known = [row for row in rows if row.kernel in kernels and row.prepare_ms is not None]
    current = [row for row in known if row.version == kernels[row.kernel].version]
    raced = {row.kernel for row in current}
    changed = times_of(row for row in known if row.kernel not in raced)
    absent = [k for k in rivals if k.name not in raced and k.family != "custom" and allowed(k)]
    if not changed and not absent:
        return False
    times = {name: ms for name, ms in times_of(current).items() if allowed(kernels[name])}
    best = min(times.values(), default=math.inf)
    if any(ms < best and allowed(kernels[name]) for name, ms in changed.items()):
        return True
    absent += (kernels[name] for name in changed if allowed(kernels[name]))
    to_beat = min((kernels[name].estimate_ms(problem, device) for name in times), default=0)
    return any(_LEAD * kernel.estimate_ms(problem, device) < to_beat for kernel in absent)


def answering(timings: Timings) -> Timings:
    """The timings that a select answers from. Of an outdated race only the failures are left, so
    that the model answers, and gives the newer kernel its chance."""
    current = timings.current()
    device, rows = current.device, current.rows
    if device.backend != "cpu":  # Other estimates are too rough.
        return current
    # To keep this quick, only kernels without any timing on the device are suspected of being new.
    timed = {row.kernel for its in rows.values() for row in its}
    untimed = {
        op: [
            k
            for k in registry.kernels("cpu", op).values()
            if k.name not in timed and not k.counterpart
        ]
        for op in {problem.op for problem in rows}
    }
    for problem, its in rows.items():
        if is_outdated(problem, device, timings.rows[problem], untimed[problem.op]):
            rows[problem] = [row for row in its if row.failure]
    return current
