"""Times the few best candidates of a problem that the selector is unsure of, and remembers."""

import threading
from collections.abc import Callable
from typing import Any

from ...kernels import registry
from ...kernels.constraints import Constraints
from ...kernels.devices import Device
from ...kernels.errors import NoKernelError
from ...kernels.problems import Problem
from ..choosing.choice import Choice, doubt
from ..choosing.state import is_here
from ..store.records import Timing
from .measure import measure

TOP = 3
SURE = 0.1  # A choice that is in no more doubt than this stands without a race.
_ONE_AT_A_TIME = threading.Lock()  # Two races at once would slow each other's kernels.


def refine(
    select: Callable[..., Choice],
    record: Callable[[Device, Problem, list[Timing]], None],
    problem: Problem,
    device: Device,
    constraints: Constraints,
    **options: Any,
) -> Choice:
    """Selects, after a race on scratch data if the answer is uncertain and the device is here.

    `select` and `record` are a selector's methods.
    """

    def choose(**changes: Any) -> Choice:
        return select(problem, device, constraints, **options | changes)

    if doubt(choice := choose()) <= SURE or not problem.flops or not is_here(device):
        return choice
    with _ONE_AT_A_TIME:
        if doubt(choose()) > SURE:  # Another thread may have been first.
            ranked = choose(explain=True)
            names = [ranked.kernel, *(other.kernel for other in ranked.alternatives)][:TOP]
            names += _favourites(select, problem, device)
            kernels = [registry.kernel(name) for name in dict.fromkeys(names)]
            record(device, problem, measure(problem, device, kernels))
    return choose()


def _favourites(select: Callable[..., Choice], problem: Problem, device: Device) -> list[str]:
    """The timings will answer callers without constraints too, so their kernel must take part.
    So must the one with the best estimate, or the race may pass for one older than that kernel."""
    try:
        choice = select(problem, device, explain=True)
    except NoKernelError:
        return []
    if choice.source == "measured":
        return []
    kernels = map(registry.kernel, (choice.kernel, *(each.kernel for each in choice.alternatives)))
    return [choice.kernel, min(kernels, key=lambda k: k.estimate_ms(problem, device)).name]
